"""An export holds what its kinds decode with, or it is refused."""

import pytest
import torch
from torch import nn

import lockstep as package
from lockstep.addons.export import huggingface
from lockstep.addons.export.huggingface import export_task
from lockstep.errors import InputError
from lockstep.storage.saved_model import load_network, save_model
from lockstep.tasks.classification import Classification
from tests.support import corpus
from tests.support.results import approximately

SENTENCES = [row["text"] for row in corpus.rows("places", "val")]


def saved(network, folder):
    save_model(network, dict(network.named_parameters()), folder, seed=0, step=0)
    return folder


def export_onnx(model, folder):
    from lockstep.addons.export.onnx.folder import export_onnx

    network = load_network(model)
    export_onnx(network, list(network.tasks), model, folder)


@pytest.fixture(scope="module")
def crf(lockstep, tmp_path_factory):
    """A saved CRF whose transitions outweigh its logits."""
    keys = ("tasks.places.kind=recipes.crf.Crf", "tasks.places.class_weights=null")
    network = lockstep.job(lockstep.tasks("places"), *keys).network
    network.tasks["places"].parameters["transitions"].data.normal_(generator=torch.Generator().manual_seed(0))
    return saved(network, tmp_path_factory.mktemp("crf") / "model")


@pytest.mark.onnx
@pytest.mark.addon("predict")
def test_a_crf_predicts_from_onnx_as_from_torch(crf, tmp_path):
    export_onnx(crf, tmp_path / "onnx")
    model = package.load(crf)
    wanted = model.predict("places", SENTENCES)
    assert package.load(tmp_path / "onnx").predict("places", SENTENCES) == approximately(wanted, 1e-5)
    model.network.tasks["places"].parameters["transitions"].data.zero_()
    without = model.predict("places", SENTENCES)
    assert [each["prediction"] for each in without] != [each["prediction"] for each in wanted]
    (tmp_path / "onnx" / "parameters.safetensors").unlink()
    with pytest.raises(InputError, match=r"parameters\.safetensors is damaged"):
        package.load(tmp_path / "onnx")


def test_transformers_cannot_hold_a_crf(crf, tmp_path):
    with pytest.raises(InputError, match=r"decodes with its learnt transitions.* Use format=onnx"):
        export_task(load_network(crf), "places", tmp_path / "out", "tiny", {})
    assert not any(tmp_path.iterdir())


class ScaledLoss(Classification):
    def new_parameters(self):
        return {"scale": torch.tensor(2.0)}

    def loss(self, logits, batch):
        return super().loss(logits * self.learnt("scale", logits), batch)


def test_transformers_does_without_a_parameter_that_only_the_loss_reads(lockstep, tmp_path):
    network = lockstep.job(lockstep.tasks("pair"), f"tasks.pair.kind={__name__}.ScaledLoss").network
    export_task(network, "pair", tmp_path, "tiny", {})
    assert b"scale" not in (tmp_path / "model.safetensors").read_bytes()


class KeepsItsLayer(Classification):
    """It decodes with a weight that a task opened from an export does not have."""

    shift = torch.zeros(2)

    def head_layers(self, hidden_size):
        layer = nn.Linear(hidden_size, self.outputs)
        self.shift = layer.bias
        return layer

    def decode(self, logits, batch):
        return super().decode(logits + self.shift.detach(), batch)


@pytest.mark.onnx
def test_onnx_with_the_right_logits_and_other_results_is_refused(lockstep, tmp_path):
    network = lockstep.job(lockstep.tasks("pair"), f"tasks.pair.kind={__name__}.KeepsItsLayer").network
    with pytest.raises(InputError, match=r"gives other results than the model.* `new_parameters`"):
        export_onnx(saved(network, tmp_path / "model"), tmp_path / "onnx")
    assert not (tmp_path / "onnx").exists()


def test_transformers_with_the_right_logits_and_other_results_is_refused(lockstep, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface, "_label_config", lambda task: {"id2label": dict(enumerate(task.labels[::-1]))})
    with pytest.raises(InputError, match="decoded to other results"):
        export_task(lockstep.job(lockstep.tasks("colour")).network, "colour", tmp_path, "tiny", {})
