"""`export format=onnx`: the graph's logits, its folder as a model, int8, and the manual's example."""

import json
import re
import shutil
import subprocess
import sys

import pytest
import torch

import lockstep as package
from lockstep.addons.export.onnx.network import OnnxNetwork
from lockstep.data.loading import Loading
from lockstep.errors import InputError
from lockstep.scoring import Scorer
from lockstep.storage.saved_model import save_description
from tests.support import corpus, encoders
from tests.support.commands import ROOT
from tests.support.results import approximately

pytestmark = pytest.mark.onnx

TEXTS = ["", "the [MASK] dog", "near new paris, " * 20, *(row["text"] for row in corpus.rows("colour", "val"))]
INPUTS = [*TEXTS, *((row["question"], row["context"]) for row in corpus.rows("where", "val"))]


class Branching(torch.nn.Linear):
    """A head whose path through the code depends on its input's values, which no graph can hold."""

    def __init__(self, hidden_size, outputs):
        super().__init__(hidden_size, outputs)

    def forward(self, hidden):
        return super().forward(hidden if hidden.isfinite().all() else hidden.nan_to_num())


@pytest.fixture(scope="module")
def calibrated(trained, tmp_path_factory):
    """The trained model, with a temperature and thresholds that change its answers."""
    folder = shutil.copytree(trained.dir / "model", tmp_path_factory.mktemp("onnx") / "model")
    manifest = json.loads((folder / "tasks.json").read_text())
    manifest["tasks"]["colour"]["calibration"] = {"temperature": 3.0, "rows": 50}
    manifest["tasks"]["colours"]["calibration"] = {"thresholds": {"red": 1e-9}, "rows": 50}
    (folder / "tasks.json").write_text(json.dumps(manifest))
    return folder


@pytest.fixture(scope="module")
def exported(lockstep, calibrated):
    folder = calibrated.parent / "float"
    output = lockstep.run("export", "format=onnx", f"output={folder}", run_dir=calibrated).output
    assert output == f"Wrote {folder / 'model.onnx'}\n"
    return folder


def largest_gap(network, graph, feeds):
    pairs = zip(*(Scorer(each, Loading(7)).read(feeds) for each in (network, graph)), strict=True)
    return max(float((first.logits - second.logits).abs().max()) for (_, first), (_, second) in pairs)


@pytest.mark.addon("multilabel", "predict", "qa")
def test_the_graph_gives_every_kinds_logits_and_calibrated_answers(lockstep, calibrated, exported):
    ours, graph = package.load(calibrated), package.load(exported)
    assert largest_gap(ours.network, graph.network, lockstep.job().splits["val"]) < 1e-4
    results = graph.predict_all(INPUTS, top_k=2)
    assert results == approximately(ours.predict_all(INPUTS, top_k=2), 1e-4)
    assert all("red" in each["colours"]["prediction"] for each in results[1 : len(TEXTS)])  # the first is empty
    assert str(ROOT).encode() not in (exported / "model.onnx").read_bytes()


@pytest.mark.addon("multilabel", "predict")
def test_predict_opens_the_export_on_two_ranks(lockstep, exported, tmp_path):
    file = corpus.write_rows(tmp_path / "in.jsonl", [{"text": text} for text in TEXTS[1:]])
    words = ["name=places", f"input={file}", "trainer.devices=2", "data.batch_size=5"]
    lines = map(json.loads, lockstep.run("predict", *words, run_dir=exported).output.splitlines())
    expected = package.load(exported).predict("places", TEXTS[1:])
    assert list(lines) == approximately([each | {"line": line} for line, each in enumerate(expected, 1)])


@pytest.mark.addon("multilabel", "predict")
def test_the_manuals_example_needs_only_onnxruntime_and_tokenizers(exported, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "src/lockstep/addons/export/README.md").read_text(), re.DOTALL)
    (code,) = (block.replace("intent", "colour") for block in blocks if "onnxruntime" in block)
    absent = "import sys; sys.modules.update(dict.fromkeys(['torch', 'transformers', 'lockstep', 'onnx']))\n"
    (tmp_path / "small").symlink_to(exported)
    label, score = subprocess.check_output([sys.executable, "-c", absent + code], cwd=tmp_path, text=True).split()
    (expected,) = package.load(exported).predict("colour", ["Wake me at six"])
    assert [label, float(score)] == approximately([expected["prediction"], expected["score"]])


@pytest.mark.addon("evaluate", "multilabel", "predict", "qa")
def test_int8_prints_its_cost_and_no_answer_depends_on_the_batch(lockstep, calibrated, exported, tmp_path):
    folder = shutil.copytree(exported, tmp_path / "int8")
    (folder / "notes.txt").write_text("mine")
    words = ["format=onnx", "quantize=true", f"output={folder}", "tasks.flow.val=gone.csv"]
    output = lockstep.run("export", *words, run_dir=calibrated).output
    assert "what int8 costs flow is not measured" in output and (folder / "notes.txt").read_text() == "mine"
    for column, model in enumerate((calibrated, folder), 2):
        lockstep.run("evaluate", f"output={tmp_path / 'scores.json'}", run_dir=model)
        scores = json.loads((tmp_path / "scores.json").read_text())["val"]
        rows = [row for row in map(str.split, output.splitlines()) if row[1:2] == ["loss"]]
        assert {row[0]: float(row[column]) for row in rows} == approximately(
            {name: each["loss"] for name, each in scores.items() if name != "flow"}, 1e-4
        )
    assert any(row[2] != row[3] for row in rows)
    model = package.load(folder)
    assert model.predict_all(INPUTS) == approximately([model.predict_all([each])[0] for each in INPUTS], 1e-12)


@pytest.mark.addon("evaluate", "multilabel", "predict")
def test_what_an_export_cannot_do_is_refused(lockstep, calibrated, exported, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for words, model, message in [
        (["export", "format=onnx", f"output={tmp_path}"], calibrated, "no earlier ONNX export"),
        (["export", "quantize=true", f"output={tmp_path / 'new'}"], calibrated, "quantize needs format=onnx"),
        (["export", f"output={tmp_path / 'new'}"], exported, "is an ONNX export"),
        (["evaluate", "trainer.precision=64"], exported, "trainer.precision: an ONNX export"),
    ]:
        assert message in lockstep.run(*words, run_dir=model, ok=False).output
    damaged = shutil.copytree(exported, tmp_path / "damaged") / "model.onnx"
    damaged.write_bytes(damaged.read_bytes()[:-64] + bytes(64))
    with pytest.raises(InputError, match="is damaged"):
        package.load(damaged.parent)


def export_job(job, folder, quantized=False):
    from lockstep.addons.export.onnx.folder import export_onnx

    network = job.network.eval()
    save_description(network, folder / "model", seed=0)
    export_onnx(network, list(network.tasks), folder / "model", folder / "onnx", quantized)
    return OnnxNetwork.load(folder / "onnx")


@pytest.mark.addon("qa")
@pytest.mark.parametrize("family", ["roberta", "distilbert", "deberta-v2", "modernbert"])
def test_other_families_and_a_users_head_give_the_same_logits(lockstep, tmp_path, family):
    head = "tasks.colour.head._target_=tests.support.heads.Mlp"
    encoder = f"model.encoder={encoders.build(family, tmp_path / family)}"
    job = lockstep.job(lockstep.tasks("colour", "pair", "places", "where"), encoder, head)
    graph = export_job(job, tmp_path)
    assert largest_gap(job.network, graph, job.splits["val"]) < 1e-4


def test_the_weights_beside_a_large_graph_have_a_checksum(lockstep, tmp_path, monkeypatch):
    save = torch.onnx.ONNXProgram.save
    monkeypatch.setattr(torch.onnx.ONNXProgram, "save", lambda *given: save(*given, external_data=True))  # as over 2 GB
    encoder = encoders.build(
        "eurobert", tmp_path / "encoder", mask_token_id=4, intermediate_size=128, num_hidden_layers=1
    )
    export_job(lockstep.job(lockstep.tasks("colour"), f"model.encoder={encoder}"), tmp_path, quantized=True)
    weights = tmp_path / "onnx" / "model.onnx.data"
    weights.write_bytes(weights.read_bytes()[::-1])
    with pytest.raises(InputError, match=r"model\.onnx\.data is damaged"):
        OnnxNetwork.load(tmp_path / "onnx")


def test_a_head_that_no_graph_can_hold_is_refused_by_name(lockstep, tmp_path):
    job = lockstep.job(lockstep.tasks("colour"), f"tasks.colour.head._target_={__name__}.Branching")
    with pytest.raises(InputError, match=r"tasks\.colour\.head \(.*Branching\).* cannot be exported"):
        export_job(job, tmp_path)
    assert [each.name for each in tmp_path.iterdir()] == ["model"]
