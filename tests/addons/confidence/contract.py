import random

from tests.support import corpus
from tests.support.contract import EXACT_AND_ZERO, case


@case(layouts=EXACT_AND_ZERO)
def abstaining(lockstep, folder):
    rng = random.Random(0)
    (folder / "other.txt").write_text("\n".join(corpus.sentence(rng, rng.choice(corpus.PLACES)) for _ in range(9)))
    keys = [f"out_of_scope={folder / 'other.txt'}", "options.abstain=0.3", "truncate=false"]
    for split, count in (("val", 54), ("test", 9)):
        rows = [corpus.classification(rng, i) for i in range(count)]
        keys.append(f"{split}={corpus.write_rows(folder / f'{split}.jsonl', rows)}")
    return [lockstep.tasks("colour"), *(f"tasks.colour.{key}" for key in keys)]
