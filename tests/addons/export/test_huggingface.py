"""Exported folders see the tokens that training saw, and the code in their cards gives Lockstep's answers."""

import re

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast, RobertaTokenizer

import lockstep as package
from lockstep import Doc
from lockstep.addons.export.huggingface import export_task, plain_model
from lockstep.model.inference import infer
from lockstep.readers.tags import split_at_spaces
from lockstep.tasks.base import examples_of
from lockstep.tasks.batch import Batch
from tests.support import corpus, encoders

LONG = "cats walking near new oslo, red dogs see \u200b old lima. " * 9


def answer(network, name, text):
    from lockstep.addons.predict.results import results_of

    task = network.tasks[name]
    batch = Batch(examples_of(task, [Doc((text,))]))
    (output,) = infer(network, [(name, batch)], "32-true", None)
    return results_of(task, output, batch)[0]


def exported(job, name, folder, seed=0):
    """The names that the card's code defines."""
    torch.manual_seed(seed)
    for part in job.network.head(name).own:
        job.network.head(name).model.get_parameter(part).data.normal_(std=0.5)
    export_task(job.network.eval(), name, folder, "tiny", {})
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL):
        exec(code.replace("path/to/this/folder", str(folder)), names)
    return names


def byte_level(folder, stock_class):
    """A RoBERTa whose tokenizer tells a word at the start of a text from one after a space."""
    encoders.build("roberta", folder)
    vocabulary = {token: i for i, token in enumerate(["<pad>", "<unk>", "<s>", "</s>", "<mask>", *"Ġacdeilnorstw"])}
    core = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.post_processor = processors.RobertaProcessing(("</s>", 3), ("<s>", 2))
    generic = PreTrainedTokenizerFast(tokenizer_object=core, unk_token="<unk>", pad_token="<pad>")
    (RobertaTokenizer(vocabulary, []) if stock_class else generic).save_pretrained(folder)
    return folder


@pytest.mark.addon("predict")
@pytest.mark.parametrize("side", ["right", "left"])
def test_the_cards_pipeline_cuts_a_long_text_as_training_did(lockstep, tmp_path, side):
    job = lockstep.job(lockstep.tasks("colour"), f"tasks.colour.truncate={side}")
    (served,), own = exported(job, "colour", tmp_path)["model"](LONG), answer(job.network, "colour", LONG)
    assert (served["label"], served["score"]) == (own["prediction"], pytest.approx(own["score"], abs=1e-5))


@pytest.mark.addon("predict", "raw_text")
@pytest.mark.parametrize("variant", ["bio", "unconstrained", "spans", "endings", "roberta", "byte level"])
def test_the_cards_function_tags_a_long_text_as_lockstep_does(lockstep, tmp_path, variant):
    options = ["tasks.places.options.constrained=false"] * (variant == "unconstrained")
    if variant in ("spans", "endings"):
        text = "a new oslo, red" if variant == "spans" else "a new oslos, red"
        file = corpus.write_rows(tmp_path / "a.jsonl", [{"text": text, "label": [[2, 10, "LOC"]]}] * 2)
        options = [f"tasks.places.train={file}", "tasks.places.val=null"]
    if variant in ("roberta", "byte level"):
        options = [f"model.encoder={byte_level(tmp_path / 'encoder', variant == 'roberta')}"]
    job = lockstep.job(lockstep.tasks("places"), *options)
    task, tag = job.network.tasks["places"], exported(job, "places", tmp_path / "out")["tag"]
    tags, doc = answer(job.network, "places", LONG)["prediction"], Doc((LONG,))
    words = doc.text_at(task.words_of(doc))
    assert tag(LONG) == list(zip(words, tags, strict=True)) and len(set(tags)) > 1 and tag("") == []
    seen = task.encode([Doc.from_words(["red", "cat"])])[0].ids
    assert AutoTokenizer.from_pretrained(tmp_path / "out")("red cat")["input_ids"] == seen


@pytest.mark.addon("predict", "raw_text")
def test_the_cards_pipeline_finds_entities_in_every_window(lockstep, tmp_path):
    job = lockstep.job(lockstep.tasks("places"), "tasks.places.options={constrained: false, overlap: 0}")
    text = "the red cat near new oslo " * 9
    served, words = exported(job, "places", tmp_path)["model"](text), split_at_spaces(text)
    tags = answer(job.network, "places", text)["prediction"]
    found = [next((e["entity_group"] for e in served if e["start"] <= at < e["end"]), "") for at, _ in words]
    assert found == [tag[2:] for tag in tags] and any(found[-14:])


@pytest.mark.addon("predict", "raw_text")
@pytest.mark.parametrize("layout", ["characters", "words", "spans"])
def test_the_cards_call_finds_a_chinese_taggers_entities(lockstep, tmp_path, layout):
    """The tokenizer is like XLM-RoBERTa's, with which the pipeline takes a whole sentence for one word."""
    text, encoder = "王明住在北京。他在AT&T工作3年。", encoders.build("xlm-roberta", tmp_path / "encoder")
    pieces = ["<pad>", "<unk>", "<s>", "</s>", "▁", *dict.fromkeys(text)]
    core = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=1))
    core.pre_tokenizer = pre_tokenizers.Metaspace()
    core.post_processor = processors.RobertaProcessing(("</s>", 3), ("<s>", 2))
    PreTrainedTokenizerFast(tokenizer_object=core, unk_token="<unk>", pad_token="<pad>").save_pretrained(encoder)
    row = {
        "characters": {"text": list(text[:6]), "label": ["B-PER", "I-PER", "O", "O", "B-LOC", "I-LOC"]},
        "words": {"text": ["王明", "住在", "北京"], "label": ["S-PER", "O", "S-LOC"]},
        "spans": {"text": text, "label": [[0, 2, "PER"], [4, 6, "LOC"]]},
    }[layout]
    file = corpus.write_rows(tmp_path / "a.jsonl", [row])
    options = [f"tasks.places.train={file}", "tasks.places.val=null", f"model.encoder={encoder}"]
    job = lockstep.job(lockstep.tasks("places"), *options)
    text = text.replace("。", "")  # Lockstep leaves marks off an entity's ends, which an untrained model puts there
    found = exported(job, "places", tmp_path / "out", seed=2)["model"](text)  # a head that finds several entities
    job.model.save(tmp_path / "model")
    (own,) = package.load(tmp_path / "model").predict("places", [text])
    wanted = [(each["label"], each["start"], each["end"], each["text"]) for each in own["entities"]]
    assert [(each["entity_group"], each["start"], each["end"], each["word"]) for each in found] == wanted
    assert len(wanted) > 1


def test_a_second_export_keeps_an_edited_card(lockstep, tmp_path, caplog):
    network, card = lockstep.job(lockstep.tasks("pair")).network, tmp_path / "README.md"

    def export(accuracy):
        export_task(network, "pair", tmp_path, "tiny", {"val": {"pair": {"examples": 1200, "accuracy": accuracy}}})

    export(0.25)
    export(0.5)
    assert "| pair | val | 1,200 | 0.5000 |\n" in card.read_text() and "is kept" not in caplog.text
    card.write_text(edited := card.read_text() + "My notes.\n")
    export(0.75)
    assert card.read_text() == edited and "0.7500" in (tmp_path / "README.generated.md").read_text()
    assert "is kept" in caplog.text


@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert"])
def test_the_embeddings_grow_for_added_tokens(lockstep, tmp_path, family):
    tokenizer = encoders.tokenizer(family)
    tokenizer.add_tokens(["<order_no>"])
    tokenizer.save_pretrained(folder := encoders.build(family, tmp_path))
    network = lockstep.job(lockstep.tasks("colour", "cloze"), f"model.encoder={folder}").network.eval()
    embeddings = network.encoder.model.get_input_embeddings().weight
    assert len(embeddings) == len(tokenizer) and torch.allclose(embeddings[-1], embeddings[:-1].mean(0), atol=1e-6)
    for name in network.tasks:
        batch = Batch(network.tasks[name].encode([Doc(("<order_no> [MASK]",))]))
        stock = plain_model(network, name)(torch.tensor(batch.ids)[None]).logits
        assert torch.allclose(network(name, batch), stock[0, batch.picks] if name == "cloze" else stock, atol=1e-5)
