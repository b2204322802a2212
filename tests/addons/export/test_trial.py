"""An export gives the network's answers in its own library, or it is refused and nothing is written."""

import json

import pytest
import torch
from sentence_transformers import CrossEncoder
from tokenizers import processors
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from lockstep import Doc, MultiTaskDataModule, MultiTaskModule
from lockstep.addons.export import huggingface
from lockstep.addons.export.huggingface import export_task, export_tasks
from lockstep.doc import Candidate
from lockstep.errors import InputError
from lockstep.tasks.batch import Batch
from tests.support import encoders

TEXTS = ["the red cat", "old dog near new oslo", "blue"]


def logits(network, name, docs):
    return network(name, Batch(network.tasks[name].encode(docs))).detach()


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def like_qwen3_embedding(folder, spare_token=True):
    """Its tokenizer ends each text with the padding token, and pads on the left."""
    tokenizer = encoders.tokenizer("qwen3")
    ends = processors.TemplateProcessing("$A [SEP]", "$A $B [SEP]", [("[SEP]", 3)])
    tokenizer.backend_tokenizer.post_processor = ends
    tokenizer.init_kwargs["padding_side"] = "left"
    if spare_token:
        tokenizer.add_special_tokens({"mask_token": "[MASK]"})
    tokenizer.save_pretrained(encoders.build("qwen3", folder))
    return folder


ENCODERS = {
    "qwen3-embedding": like_qwen3_embedding,
    "embeddinggemma": lambda folder: encoders.build("gemma3_text", folder, use_bidirectional_attention=True),
    "eurobert": lambda folder: encoders.build("eurobert", folder, mask_token_id=4, auto_map={"AutoModel": "own.Model"}),
}


@pytest.mark.parametrize(
    ("encoder", "pooling"),
    [("qwen3-embedding", None), ("embeddinggemma", None), ("eurobert", None), ("eurobert", "first")],
)
def test_an_exported_classifier_reads_the_tokens_that_training_read(lockstep, tmp_path, encoder, pooling):
    """A stored model may have decided on another `pooling` than its family's."""
    data = lockstep.job(lockstep.tasks("colour"), f"model.encoder={ENCODERS[encoder](tmp_path / 'encoder')}").data
    data.tasks["colour"].decided.pooling = pooling
    network = MultiTaskModule(data).network
    for part in network.head("colour").own:
        network.head("colour").model.get_parameter(part).data.normal_(std=0.5)
    export_task(network, "colour", tmp_path / "out", encoder, {})
    stock = AutoModelForSequenceClassification.from_pretrained(tmp_path / "out")
    found = stock(**AutoTokenizer.from_pretrained(tmp_path / "out")(TEXTS, padding=True, return_tensors="pt")).logits
    assert torch.allclose(found, logits(network, "colour", [Doc((text,)) for text in TEXTS]), atol=1e-5)
    assert "auto_map" not in json.loads((tmp_path / "out" / "config.json").read_text())
    if encoder == "eurobert":
        assert stock.config.classifier_pooling == ("bos" if pooling == "first" else "late")


def test_an_export_with_other_logits_is_refused_and_writes_nothing(lockstep, tmp_path):
    encoder = like_qwen3_embedding(tmp_path / "encoder", spare_token=False)
    network = lockstep.job(lockstep.tasks("colour", "places"), f"model.encoder={encoder}").network
    export_task(network, "places", tmp_path / "out" / "places", "tiny", {})
    before, folders = contents(tmp_path), {name: tmp_path / "out" / name for name in ("places", "colour")}
    with pytest.raises(InputError, match=r"colour cannot be exported.* transformers would give other .* format=onnx"):
        export_tasks(network, folders, "another name", {})
    assert contents(tmp_path) == before


@pytest.mark.addon("search")
def test_vectors_are_also_tried_in_sentence_transformers(lockstep, tmp_path, monkeypatch):
    keys = ["tasks.pair.kind=embedding", "tasks.pair.label=null"]
    network, files = lockstep.job(lockstep.tasks("pair"), *keys).network, huggingface.module_files
    monkeypatch.setattr(huggingface, "module_files", lambda _, *others: files("max", *others))
    with pytest.raises(InputError, match="sentence-transformers would give other answers"):
        export_task(network, "pair", tmp_path / "new" / "out", "tiny", {})
    assert not contents(tmp_path)


@pytest.mark.addon("search")
@pytest.mark.parametrize("family", ["bert", "qwen3"])
def test_a_reranker_with_a_chat_template_is_exported_without_it(home, tmp_path, family):
    tokenizer = encoders.tokenizer(family)
    tokenizer.chat_template = "{% for message in messages %}where {{ message.content }}{% endfor %}"
    tokenizer.save_pretrained(encoder := encoders.build(family, tmp_path / "encoder"))
    rows = [{"q": "red", "c": text, "label": int(text == "blue")} for text in TEXTS]
    task = {"kind": "ranking", "text": ["q", "c"], "group": "q", "train": rows}
    network = MultiTaskModule(MultiTaskDataModule({"t": task}, encoder, cache_dir=home / "cache")).network
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "chat_template.jinja").write_text(tokenizer.chat_template)  # of an earlier export
    export_task(network, "t", tmp_path / "out", "tiny", {})
    found = CrossEncoder(str(tmp_path / "out")).predict([("red", text) for text in TEXTS])
    query = Doc(("red",), candidates=list(map(Candidate, TEXTS)))
    assert found.tolist() == pytest.approx(logits(network, "t", [query])[:, 0].tolist(), abs=1e-5)
