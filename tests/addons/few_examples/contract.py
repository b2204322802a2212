from tests.support import encoders
from tests.support.contract import EXACT_AND_ZERO, case


def sentence_encoder(family, folder, pooling="mean"):
    encoders.build(family, folder)
    return encoders.with_sentence_modules(folder, pooling, True, 16, 48)


@case(layouts=(*EXACT_AND_ZERO, "ZeRO 3"))
def prototypes(lockstep, folder):
    encoder, labels = sentence_encoder("bert", folder / "encoder"), "tasks.colour.labels=[red,green,blue,new_cat]"
    return [lockstep.tasks("colour", "places"), f"model.encoder={encoder}", labels]
