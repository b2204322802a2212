"""A user's kind uses each hook that lies outside training."""

import json
from dataclasses import replace

import pytest

import lockstep as package
from lockstep.addons.analysis.explainer import Explainer, Piece, Quote
from lockstep.errors import InputError
from lockstep.tasks.classification import Classification
from lockstep.tasks.labels import Doubt


class LoudExplainer(Explainer):
    unit = "shout"

    def quote(self, doc, truth, prediction):
        return Quote("<b>so loud</b>", [Piece(truth)], [Piece(prediction)])


class Loud(Classification):
    result_keys = ("backwards",)

    def doubts(self):
        return [Doubt("labels", "they are too quiet.")]

    def label_lines(self, example, tokens):
        return {"shout": example.doc.labels[0].upper()}

    def explainer(self):
        return LoudExplainer(self)

    def decode(self, logits, batch):
        pairs = zip(super().decode(logits, batch), batch.examples, strict=True)
        return [replace(doc, texts=example.doc.texts) for doc, example in pairs]

    def result(self, doc):
        return super().result(doc) | ({"backwards": " ".join(reversed(doc.text.split()))} if doc.texts else {})

    def adjust_export(self, recipe):
        recipe.notes, recipe.config, recipe.files = "Mind your ears.", {"volume": 11}, {"loud.json": [11]}


@pytest.mark.addon("export", "predict", "report")
def test_a_kind_says_how_it_is_checked_explained_predicted_and_exported(lockstep, tmp_path):
    from lockstep.addons.export.huggingface import export_task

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
