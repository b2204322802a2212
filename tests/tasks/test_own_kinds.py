"""A user's kind answers for itself, and inherits what it leaves unsaid."""

import pytest

import lockstep as package
from lockstep.doc import Doc
from lockstep.errors import InputError
from lockstep.tasks.classification import Classification
from lockstep.tasks.labels import Decisions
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


@pytest.mark.parametrize("name", corpus.present("colour", "colours", "places", "where"))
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


@pytest.mark.addon("confidence", "predict")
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
