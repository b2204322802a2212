"""Few examples: who starts from prototypes, what they are, and that the head goes wherever another one does."""

import json

import pytest
import torch
from lightning.pytorch import Callback
from torch.nn.functional import normalize
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

import lockstep as package
from lockstep.addons.few_examples.feature import _label_rows, label_texts
from lockstep.errors import InputError
from lockstep.storage.checkpoints import Begun, with_begun_defaults
from lockstep.storage.identity import DEFAULTS, differences
from lockstep.storage.saved_model import describe
from lockstep.training import build
from tests.addons.few_examples.contract import prototypes, sentence_encoder
from tests.support import corpus, encoders
from tests.support.commands import gap
from tests.support.own_trainer import trainer_of

pytestmark = pytest.mark.filterwarnings("ignore")

ROWS = corpus.rows("colour", "train")
TEXTS = [row["text"] for row in corpus.rows("colour", "val")]


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return sentence_encoder("bert", tmp_path_factory.mktemp("few") / "encoder")


def data_of(home, encoder, settings=None, **keys):
    task = {"kind": "classification", "train": ROWS} | keys
    return package.MultiTaskDataModule({"colour": task}, encoder, cache_dir=home / "cache", **settings or {})


class FirstWeights(Callback):
    def on_train_start(self, trainer, module):
        self.layer = {name: each.clone() for name, each in module.network.head("colour").model.named_parameters()}


def fitted(data, folder, steps=2, ckpt_path=None):
    """The module, the first weights of its head, and its Trainer."""
    module, first = package.MultiTaskModule(data, lr=1e-3, weight_decay=0), FirstWeights()
    trainer = trainer_of(folder, max_steps=steps, callbacks=[first], enable_checkpointing=False)
    trainer.fit(module, datamodule=data, ckpt_path=ckpt_path)
    return module, first.layer, trainer


@pytest.mark.addon("predict")
def test_the_head_starts_from_the_mean_of_rows_name_and_description(home, encoder, tmp_path):
    keys = {"labels": [*corpus.COLOURS, "new_cat", "7"], "options": {"descriptions": {"red": "very old dog"}}}
    ignored = {"text": "oslo", "label": "red", "w": 0}
    data = data_of(home, encoder, train=[row | {"w": 1} for row in ROWS] + [ignored], weight="w", **keys)
    module, first, _ = fitted(data, tmp_path)
    assert len(data.training_feeds["colour"]) == len(ROWS) + 1 + 4  # with three names and a description

    model, tokenizer = AutoModel.from_pretrained(encoder).double(), AutoTokenizer.from_pretrained(encoder)

    def vector(text):
        mean = model(**tokenizer(text, return_tensors="pt"))[0][0].mean(0).detach()
        return normalize(mean - mean.mean(), dim=0)

    texts = [[row["text"] for row in ROWS if row["label"] == label] + [label] for label in corpus.COLOURS]
    texts = [[*texts[0], "very old dog"], *texts[1:], ["new cat"]]
    means = normalize(torch.stack([sum(map(vector, own)) for own in texts]))
    torch.testing.assert_close(first["output.weight"], torch.cat([10 * means, torch.zeros(1, 16)]))
    assert first["output.bias"].tolist() == [0, 0, 0, 0, -10]

    moved = (module.network.head("colour").model.output.weight != first["output.weight"]).any(1)
    assert moved.tolist() == [True, True, True, False, True]
    module.save(tmp_path / "model")
    assert package.load(tmp_path / "model").predict("colour", ["new cat"])[0]["prediction"] == "new_cat"


@pytest.mark.parametrize(
    ("labels", "wanted"),
    [
        (["0", "1", "-1"], [[], [], []]),
        (["LABEL_0", "LABEL_1", "other"], [[], [], ["other"]]),
        (["A", "B1", "退款"], [[], [], ["退款"]]),
        (["card_arrival", "PlayMusic", "sci.space"], [["card arrival"], ["Play Music"], ["sci space"]]),
    ],
)
def test_only_names_that_say_something_are_read(home, encoder, labels, wanted):
    rows = [{"text": "a cat", "label": label} for label in labels]
    assert label_texts(data_of(home, encoder, train=rows, labels=labels).tasks["colour"]) == wanted


def test_who_gets_prototypes_by_default(home, encoder, tmp_path):
    def has_them(encoder, **keys):
        return data_of(home, encoder, **keys).tasks["colour"].decided.prototypes

    plain, many_labels = home / "bert", [{"text": "a cat", "label": str(n % 10)} for n in range(30)]
    assert has_them(encoder)
    assert has_them(encoder, train=ROWS * 29)
    assert has_them(encoder, train=[{"text": "a cat", "label": str(n % 15)} for n in range(600)])
    assert has_them(plain, train=many_labels)
    assert has_them(plain, train=ROWS * 8, labels=[*corpus.COLOURS, "paris"])
    assert has_them(plain, options={"descriptions": {"red": "a cat"}})
    assert not has_them(encoder, train=ROWS * 30)
    assert not has_them(plain, train=many_labels * 14)
    assert not has_them(plain)
    assert not has_them(encoder, options={"prototypes": False})
    assert not has_them(encoder, train=corpus.rows("pair", "train"), text=["a", "b"])
    assert not has_them(sentence_encoder("mpnet", tmp_path / "mpnet"))  # it could not be exported
    assert not has_them(encoders.build("bert", tmp_path / "own", AutoModelForSequenceClassification), train=many_labels)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"options": {"prototypes": "yes"}}, "prototypes is 'yes'; it should be a valid boolean"),
        ({"options": {"descriptions": ["a cat"]}}, "descriptions is .*; it should be a valid dictionary"),
        ({"options": {"descriptions": {"gren": "a cat"}}}, "'gren' is no label. Did you mean 'green'"),
        ({"options": {"descriptions": {"red": None}}}, "'red' has None, which is no text"),
        ({"options": {"descriptions": {"red": "a cat"}, "prototypes": False}}, "only prototypes read them"),
        ({"options": {"prototypes": True}, "text": ["text", "text"]}, "prototypes: it does not work on pairs"),
    ],
)
def test_options_that_cannot_work_are_refused(home, encoder, keys, message):
    with pytest.raises(InputError, match=message):
        data_of(home, encoder, **keys)


def test_a_small_set_trains_longer_and_is_validated_as_often(lockstep, home, encoder):
    rows = [{"text": "a cat", "label": str(n % 20)} for n in range(40)]
    assert [data_of(home, each, train=rows).least_steps for each in (encoder, home / "bert")] == [40, 80]

    def length(*keys):
        job = lockstep.job(lockstep.tasks("colour"), "trainer.check_val_every_n_epoch=1", *keys)
        return job.plan.steps, job.val_every

    assert length("trainer.max_epochs=auto") == (45, 9)
    assert length("trainer.max_epochs=auto", "data.batch_size=2") == (45, 9)
    assert length("trainer.max_epochs=auto", "trainer.max_steps=7") == (7, 3)
    assert length("trainer.max_epochs=5") == (15, 3)


@pytest.mark.addon("export", "predict")
@pytest.mark.parametrize(("family", "pooling"), [("bert", "mean"), ("bert", "first"), ("xlm-roberta", "mean")])
def test_the_export_is_the_familys_own_classifier(home, tmp_path, family, pooling):
    from lockstep.addons.export.huggingface import export_task

    module, _, _ = fitted(data_of(home, sentence_encoder(family, tmp_path / "encoder", pooling)), tmp_path)
    module.save(tmp_path / "model")
    ours = package.load(tmp_path / "model")
    assert ours.network.head("colour").pooling == pooling
    export_task(ours.network.float(), "colour", tmp_path / "out", "tiny", {})
    tokens = AutoTokenizer.from_pretrained(tmp_path / "out")(TEXTS, padding=True, return_tensors="pt")
    scores = AutoModelForSequenceClassification.from_pretrained(tmp_path / "out")(**tokens).logits.softmax(-1).amax(1)
    assert scores.tolist() == pytest.approx([each["score"] for each in ours.predict("colour", TEXTS)], abs=1e-4)


@pytest.mark.addon("export")
def test_another_family_is_told_to_export_to_onnx(home, tmp_path):
    from lockstep.addons.export.huggingface import export_task

    data = data_of(home, sentence_encoder("mpnet", tmp_path / "encoder"), options={"prototypes": True})
    with pytest.raises(InputError, match=r"cannot hold a head that started from prototypes\. Use format=onnx"):
        export_task(package.MultiTaskModule(data).network, "colour", tmp_path / "out", "tiny", {})


@pytest.mark.addon("update")
def test_an_update_keeps_the_head_and_gives_a_new_label_its_prototype(home, encoder, tmp_path):
    earlier, _, _ = fitted(data_of(home, encoder), tmp_path)
    earlier.save(tmp_path / "model")
    rows = [{"text": f"{word} oslo", "label": "town"} for word in corpus.FILLER] * 20
    data = data_of(home, None, {"init_from": tmp_path / "model", "keep_tasks": True}, train=rows)
    _, first, _ = fitted(data, tmp_path)
    by_label = dict(zip(data.tasks["colour"].labels, first["output.weight"], strict=True))
    kept = torch.stack([by_label[label] for label in sorted(corpus.COLOURS)])
    torch.testing.assert_close(kept, earlier.network.head("colour").model.output.weight, atol=1e-6, rtol=0)
    assert float(by_label["town"].detach().norm()) == pytest.approx(10)


@pytest.mark.addon("migrations")
def test_a_run_of_release_3_continues_with_its_head_and_its_length(lockstep, home, encoder, tmp_path):
    settings = lockstep.settings(lockstep.tasks("colour"), f"model.encoder={encoder}", "trainer.max_epochs=auto")
    then = build(settings.changed(trainer={"max_epochs": 5}, tasks={"colour": {"options": {"prototypes": False}}}))
    recorded = {key: value for key, value in then.identity.items() if "prototypes" not in key and key != DEFAULTS}
    assert build(settings).network.tasks["colour"].decided.prototypes
    for _ in range(2):  # and again, from a checkpoint of the continued run
        begun = Begun.of(recorded, describe(then.network, settings.seed), tmp_path)
        then = build(with_begun_defaults(settings, begun), begun=begun)
        assert (differences(recorded, then.identity), then.plan.steps) == ("", 15)
        assert not then.network.tasks["colour"].decided.prototypes
        recorded = then.identity

    module, _, trainer = fitted(data_of(home, encoder, options={"prototypes": False}), tmp_path)
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    checkpoint = torch.load(tmp_path / "last.ckpt")
    manifest = json.loads(checkpoint["hyper_parameters"]["data"]["tasks.json"])
    del manifest["tasks"]["colour"]["decided"]["options"]["prototypes"], manifest["tasks"]["colour"]["spec"]["options"]
    checkpoint["hyper_parameters"]["data"]["tasks.json"] = json.dumps(manifest).encode()
    torch.save(checkpoint, tmp_path / "last.ckpt")
    _, first, _ = fitted(data_of(home, encoder), tmp_path, steps=3, ckpt_path=tmp_path / "last.ckpt")
    assert gap(first, dict(module.network.head("colour").model.named_parameters())) == 0


@pytest.mark.addon("export", "predict")
@pytest.mark.onnx
def test_the_onnx_export_gives_the_same_answers(lockstep, tmp_path):
    run = lockstep.train(*prototypes.overrides(lockstep, tmp_path), "trainer.max_steps=8")
    assert "heads.for_colour.model.output.weight" in run.weights
    lockstep.run("export", "format=onnx", "name=colour", f"output={tmp_path / 'graph'}", run_dir=run.dir)
    ours, graph = (package.load(each).predict("colour", TEXTS) for each in (run.dir, tmp_path / "graph"))
    assert [each["score"] for each in graph] == pytest.approx([each["score"] for each in ours], abs=1e-4)


def test_of_many_columns_the_longest_holds_a_labels_name(home, encoder, tmp_path):
    data = data_of(home, encoder, train=[row | {"a": "cat", "n": 1} for row in ROWS], text=["a", "text", "n"])
    _, first, _ = fitted(data, tmp_path)
    assert first["output.weight"].any(1).all() and len(data.training_feeds["colour"]) == len(ROWS) + 3
    assert [row.texts for row, *_ in _label_rows(data.tasks["colour"])] == [
        ("", label, "") for label in data.tasks["colour"].labels
    ]
