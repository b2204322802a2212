"""A user's kind answers for itself, and inherits what it leaves unsaid."""

import json
from typing import ClassVar

import pytest

import lockstep as package
from lockstep.errors import InputError
from lockstep.export.huggingface import export_task
from lockstep.tasks.classification import Classification
from lockstep.tasks.explainer import Explainer, Piece, Quote
from lockstep.tasks.multilabel import Multilabel
from lockstep.tasks.qa import QuestionAnswering
from lockstep.tasks.survey import Doubt
from lockstep.tasks.tagging import Tagging


class Focal(Classification):
    default_options: ClassVar = {"gamma": 2.0}


class Calibrated(Classification):
    default_options: ClassVar = {"calibrate": True}


class Both(Focal, Calibrated):
    pass


class OwnLabels(Multilabel):
    default_options: ClassVar = {"gamma": 2.0}


class OwnTags(Tagging):
    default_options: ClassVar = {"gamma": 2.0}


class OwnAnswers(QuestionAnswering):
    default_options: ClassVar = {"gamma": 2.0}


def rebuilt(kind, task, **options):
    return kind(
        task.name, task.spec.model_copy(update={"options": options}), task.survey, task.tokenizer, task.max_length
    )


@pytest.fixture(scope="module")
def feeds(lockstep):
    return lockstep.job(lockstep.tasks("colour", "colours", "places", "where")).splits["train"]


@pytest.mark.parametrize(
    ("name", "kind"), [("colour", Focal), ("colours", OwnLabels), ("places", OwnTags), ("where", OwnAnswers)]
)
def test_a_subclasses_options_add_to_its_parents_and_change_no_example(feeds, name, kind):
    parent, rows = feeds[name].task, list(feeds[name].rows)
    task = rebuilt(kind, parent, **parent.spec.options)
    assert task.options == parent.options | {"gamma": 2.0}
    assert task.encode(rows) == parent.encode(rows)


def test_a_subclass_with_an_option_is_calibrated_only_if_asked(feeds):
    parent = feeds["colour"].task
    assert rebuilt(Focal, parent).calibrator() is None
    assert rebuilt(Focal, parent, calibrate=True).calibrator() is not None
    assert rebuilt(Both, parent).options == parent.option_defaults() | {"calibrate": True, "gamma": 2.0}
    assert rebuilt(OwnLabels, feeds["colours"].task, threshold=0.25).label_thresholds()["red"] == 0.25
    with pytest.raises(InputError, match=r"options\.gamma: unknown option"):
        rebuilt(Classification, parent, gamma=1.0)


class LoudExplainer(Explainer):
    unit = "shout"

    def label_lines(self, label, example, tokens):
        return {"shout": label.upper()}

    def quote(self, row, truth, prediction):
        return Quote("<b>so loud</b>", [Piece(truth)], [Piece(prediction)])


class Loud(Classification):
    """Uses each hook that lies outside training."""

    result_keys = ("prediction", "score", "backwards")

    def doubts(self):
        return [Doubt("labels", "they are too quiet.")]

    def explainer(self):
        return LoudExplainer(self)

    def readings(self, row):
        return [row, row._replace(values=(" ".join(reversed(row.values[0].split())), None))]

    def result(self, row, decoded):
        return decoded[0] | {"backwards": decoded[1]["score"]}

    def export_recipe(self):
        recipe = super().export_recipe()
        recipe.notes, recipe.config, recipe.files = "Mind your ears.", {"volume": 11}, {"loud.json": [11]}
        return recipe


def test_a_kind_says_how_it_is_checked_explained_predicted_and_exported(lockstep, tmp_path):
    run = lockstep.train(
        lockstep.tasks("colour"), f"tasks.colour.kind={__name__}.Loud", "trainer.max_steps=1", run_dir=tmp_path / "run"
    )
    assert "colour: labels: they are too quiet." in run.output and "  shout: " in run.output
    page = (tmp_path / "run/report.html").read_text()
    assert "per shout" in page and "&lt;b&gt;so loud&lt;/b&gt;" in page

    model = package.load(tmp_path / "run")
    first, second = model.predict("colour", ["red cat", "cat red"], batch_size=1)
    assert first["backwards"] == second["score"] != first["score"]
    with pytest.raises(InputError, match="'backwards' of its own"):
        model.predict("colour", [{"text": "a", "backwards": 1}], keep=["backwards"])

    export_task(model.network, "colour", tmp_path / "out", "tiny", {})
    assert "Mind your ears." in (tmp_path / "out/README.md").read_text()
    assert json.loads((tmp_path / "out/config.json").read_text())["volume"] == 11
    assert json.loads((tmp_path / "out/loud.json").read_text()) == [11]
