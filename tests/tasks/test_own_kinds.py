"""A user's kind answers for itself, and inherits what it leaves unsaid."""

import json
from dataclasses import replace

import pytest

import lockstep as package
from lockstep.addons.analysis.explainer import Explainer, Piece, Quote
from lockstep.addons.export.huggingface import export_task
from lockstep.doc import Doc
from lockstep.errors import InputError
from lockstep.tasks.classification import Classification
from lockstep.tasks.survey import Decisions, Doubt
from tests.support import corpus


class Focal(Classification):
    class Options(Classification.Options):
        gamma: float = 2.0


class Uncalibrated(Classification):
    class Options(Classification.Options):
        calibrate: bool | None = False


class Both(Focal, Uncalibrated):
    class Options(Uncalibrated.Options, Focal.Options):
        pass


def with_gamma(task):
    class Own(type(task)):
        class Options(task.Options):
            gamma: float = 2.0

    return Own


def rebuilt(kind, task, **options):
    spec = task.spec.model_copy(update={"options": options})
    return kind(task.name, spec, task.survey, Decisions(task.max_length, task.decided.truncate), task.tokenizer)


@pytest.fixture(scope="module")
def feeds(lockstep):
    return lockstep.job().splits["train"]


@pytest.mark.parametrize("name", [name for name in ("colour", "colours", "places", "where") if name in corpus.TASKS])
def test_a_subclasses_options_add_to_its_parents_and_change_no_example(feeds, name):
    parent, docs = feeds[name].task, list(feeds[name].docs)

    task = rebuilt(with_gamma(parent), parent, **parent.spec.options)
    assert dict(task.options) == dict(parent.options) | {"gamma": 2.0}
    assert task.encode(docs) == parent.encode(docs)


@pytest.mark.addon("multilabel")
def test_a_subclass_applies_its_parents_options(feeds):
    parent = feeds["colours"].task
    assert rebuilt(with_gamma(parent), parent, threshold=0.25).thresholds["red"] == 0.25


def test_a_subclass_takes_its_parents_options_and_the_parent_refuses_the_subclasses(feeds):
    parent = feeds["colour"].task
    assert dict(rebuilt(Both, parent).options) == dict(Classification.Options()) | {"calibrate": False, "gamma": 2.0}
    with pytest.raises(InputError, match=r"options\.gamma is not a setting"):
        rebuilt(Classification, parent, gamma=1.0)


class WithMargin(Classification):
    """It calls no method of its parent, and knows nothing of calibration."""

    def decode(self, logits, batch):
        scores, labels = (part.tolist() for part in logits.softmax(-1).topk(2))
        return [
            Doc(labels=[self.labels[best]], scores=[first], extras={"margin": first - second})
            for (first, second), (best, _) in zip(scores, labels, strict=True)
        ]


def test_a_subclass_with_its_own_decode_is_calibrated_and_has_a_confidence(lockstep, tmp_path):
    rows = corpus.rows("colour", "val")
    val = corpus.write_rows(tmp_path / "val.jsonl", rows * 3)  # calibration takes 50 rows
    options = [lockstep.tasks("colour"), f"tasks.colour.val={val}", "trainer.max_steps=30", "optim.lr=1e-2"]
    own = f"tasks.colour.kind={__name__}.WithMargin"

    def predictions(*keys):
        model = package.load(lockstep.train(*options, *keys).dir)
        return model.predict("colour", [row["text"] for row in rows])

    shipped, subclassed, as_trained = (
        predictions(),
        predictions(own),
        predictions(own, "tasks.colour.options.calibrate=false"),
    )
    for wanted, found, uncalibrated in zip(shipped, subclassed, as_trained, strict=True):
        assert 0 < found.pop("margin") < found["score"]
        assert found.keys() == {"prediction", "score", "confidence"} and found == wanted
        assert abs(found["score"] - uncalibrated["score"]) > 1e-3
    assert any(found["confidence"] < found["score"] for found in subclassed)


class WithOldOptions(Classification):
    default_options = {"gamma": 2.0}  # noqa: RUF012


class InheritsOldOptions(WithOldOptions):
    pass


class WithOldReadings(Classification):
    def readings(self, row):
        return [row, row]


class WithOldWeights(Classification):
    def class_weights(self):
        return [1.0, 2.0, 3.0]


class WithOldTruth(Classification):
    def truth(self, example):
        return "red"


@pytest.mark.parametrize(
    ("kind", "hook"),
    [
        ("WithOldOptions", "default_options"),
        ("InheritsOldOptions", "default_options"),
        ("WithOldReadings", "readings"),
        ("WithOldWeights", "class_weights"),
        ("WithOldTruth", "truth"),
    ],
)
def test_a_kind_with_a_hook_that_nothing_calls_is_refused(lockstep, kind, hook):
    with pytest.raises(InputError) as refusal:
        lockstep.job(lockstep.tasks("colour"), f"tasks.colour.kind={__name__}.{kind}")
    assert str(refusal.value) == (
        f"tasks.colour.kind: {__name__}.{kind} has `{hook}`, which Lockstep does not use. "
        "CHANGELOG.md shows how to port a kind."
    )


class SquaredLogits:
    def loss(self, logits, batch):
        return logits.square().sum()


class WithMixedInLoss(SquaredLogits, Classification):
    pass


def test_a_loss_from_a_mixin_does_not_inherit_the_keys_of_the_loss_that_it_replaces(lockstep):
    kind = f"tasks.colour.kind={__name__}.WithMixedInLoss"
    with pytest.raises(InputError, match=r"tasks\.colour\.label_smoothing: .* does not apply it"):
        lockstep.job(lockstep.tasks("colour"), kind, "tasks.colour.label_smoothing=0.1")


class LoudExplainer(Explainer):
    unit = "shout"

    def label_lines(self, example, tokens):
        return {"shout": example.doc.labels[0].upper()}

    def quote(self, doc, truth, prediction):
        return Quote("<b>so loud</b>", [Piece(truth)], [Piece(prediction)])


class Loud(Classification):
    """Uses each hook that lies outside training."""

    result_keys = ("backwards",)

    def doubts(self):
        return [Doubt("labels", "they are too quiet.")]

    def explainer(self):
        return LoudExplainer(self)

    def decode(self, logits, batch):
        pairs = zip(super().decode(logits, batch), batch.examples, strict=True)
        return [replace(doc, texts=example.doc.texts) for doc, example in pairs]

    def result(self, doc):
        return super().result(doc) | ({"backwards": " ".join(reversed(doc.text.split()))} if doc.texts else {})

    def adjust_export(self, recipe):
        recipe.notes, recipe.config, recipe.files = "Mind your ears.", {"volume": 11}, {"loud.json": [11]}


def test_a_kind_says_how_it_is_checked_explained_predicted_and_exported(lockstep, tmp_path):
    run = lockstep.train(
        lockstep.tasks("colour"), f"tasks.colour.kind={__name__}.Loud", "trainer.max_steps=1", run_dir=tmp_path / "run"
    )
    assert "colour: labels: they are too quiet." in run.output and "  shout: " in run.output
    page = (tmp_path / "run/report.html").read_text()
    assert "per shout" in page and "&lt;b&gt;so loud&lt;/b&gt;" in page

    model = package.load(tmp_path / "run")
    first, second = model.predict("colour", ["red cat", "cat red"], batch_size=1)
    assert (first["backwards"], second["backwards"]) == ("cat red", "red cat") and first["score"] != second["score"]
    with pytest.raises(InputError, match="'backwards' of its own"):
        model.predict("colour", [{"text": "a", "backwards": 1}], keep=["backwards"])

    export_task(model.network, "colour", tmp_path / "out", "tiny", {})
    assert "Mind your ears." in (tmp_path / "out/README.md").read_text()
    assert json.loads((tmp_path / "out/config.json").read_text())["volume"] == 11
    assert json.loads((tmp_path / "out/loud.json").read_text()) == [11]
