"""What an encoder's own files say counts: its prompts, pooling, head, adapter and attention."""

import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Pooling, Transformer
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer, BertTokenizer

import lockstep as package
from lockstep import MultiTaskDataModule, MultiTaskModule
from lockstep.doc import Candidate, Doc
from lockstep.errors import InputError
from lockstep.model.pretrained import Pretrained
from lockstep.tasks.batch import Batch, Example
from tests.support import encoders

CASES = Path(__file__).parents[1] / "cases"
TEXTS = ["the Red cat", "old dog near oslo", "blue"]
SEARCH = {
    "kind": "embedding",
    "text": ["q", "p"],
    "train": [{"q": text, "p": f"a {text} walking"} for text in TEXTS],
}
RERANK = {
    "kind": "ranking",
    "text": ["q", "c"],
    "group": "q",
    "train": [{"q": "red", "c": text, "label": int(text == "blue")} for text in TEXTS],
}
CLASSES = {"kind": "classification", "train": [{"text": text, "label": text[0]} for text in TEXTS]}
PROMPTS = {"query": "where ", "document": "the ", "cluster": "near "}


@pytest.fixture
def module_for(home):
    def module(task, encoder=None, name="t", **settings):
        return MultiTaskModule(MultiTaskDataModule({name: task}, encoder, cache_dir=home / "cache", **settings)).eval()

    return module


def logits(module, text, candidates=(), name="t"):
    doc = Doc((text,), candidates=list(map(Candidate, candidates)))
    return module.network(name, Batch(module.network.tasks[name].encode([doc]))).detach()


def hidden_states(encoder, *texts):
    batch = Batch([Example.of([encoder.pretrained.tokenizer.window(ids)]) for ids in texts])
    return encoder(batch, np.arange(len(batch.ids))).detach(), batch


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.fixture(scope="module")
def sentence_folder(tmp_path_factory):
    """It has every setting, and a cased tokenizer of a family's own class."""
    folder = encoders.build("bert", tmp_path_factory.mktemp("plain"))
    BertTokenizer({token: i for i, token in enumerate(encoders.VOCABULARY)}, do_lower_case=False).save_pretrained(
        folder
    )
    modules = [Transformer(str(folder)), Pooling(16, "cls")]
    model = SentenceTransformer(modules=modules, prompts=PROMPTS, similarity_fn_name="dot", truncate_dim=12)
    model.save(str(folder := tmp_path_factory.mktemp("sentence")), create_model_card=False)
    edit(folder / "sentence_bert_config.json", do_lower_case=True)
    return folder


def assert_same_vectors(theirs, ours, name="t"):
    for role, encode in (("query", theirs.encode_query), ("passage", theirs.encode_document)):
        vectors = [result["prediction"] for result in ours.predict(name, TEXTS, role=role)]
        assert np.abs(encode(TEXTS) - vectors).max() < 1e-5


@pytest.mark.addon("export", "predict", "search")
def test_prompts_case_size_and_similarity_are_followed_saved_and_exported(module_for, sentence_folder, tmp_path):
    from lockstep.addons.export.huggingface import export_task

    module_for(SEARCH, sentence_folder).save(tmp_path / "model")
    ours, theirs = package.load(tmp_path / "model"), SentenceTransformer(str(sentence_folder))
    assert_same_vectors(theirs, ours)
    export_task(ours.network, "t", tmp_path / "out", "tiny", {})
    exported = SentenceTransformer(str(tmp_path / "out"))
    assert_same_vectors(exported, ours)
    assert (exported.prompts, exported.default_prompt_name, exported.similarity_fn_name) == (PROMPTS, None, "dot")
    assert exported[0].do_lower_case


@pytest.mark.addon("export")
def test_a_classifier_of_a_lower_casing_encoder_exports_its_case(module_for, sentence_folder, tmp_path):
    from lockstep.addons.export.huggingface import export_task

    export_task(module_for(CLASSES, sentence_folder).network, "t", tmp_path, "tiny", {})
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    assert tokenizer.tokenize("Red") == ["red"]


@pytest.mark.addon("search")
@pytest.mark.parametrize("similarity", ["cosine", "dot", "euclidean", "manhattan"])
def test_the_loss_and_the_scores_use_the_encoders_similarity(module_for, sentence_folder, tmp_path, similarity):
    folder = shutil.copytree(sentence_folder, tmp_path / "encoder")
    edit(folder / "config_sentence_transformers.json", similarity_fn_name=similarity)
    theirs, task = SentenceTransformer(str(folder)), module_for(SEARCH, folder).network.tasks["t"]
    batch = Batch(
        task.encode([Doc((f"red {word}",), candidates=[Candidate(word, 1.0)]) for word in encoders.WORDS[:12]])
    )
    vectors = torch.randn(24, 4, generator=torch.Generator().manual_seed(0))
    scores = theirs.similarity(vectors[::2], vectors[1::2])
    scaled = scores * (20 if similarity == "cosine" else 1)
    wanted = torch.nn.functional.cross_entropy(scaled, torch.arange(12), reduction="sum")
    assert float(task.loss(vectors, batch)) == pytest.approx(float(wanted), rel=1e-5)
    metric, ranks = task.metrics()["mrr"], (scores >= scores.diag()[:, None]).sum(1)
    metric.update(*task.metric_inputs(vectors.double(), batch))
    assert float(metric.compute()) == pytest.approx(float(((ranks <= 10) / ranks).mean()))


@pytest.mark.addon("search")
def test_the_tasks_options_win_over_the_encoder(module_for, sentence_folder):
    options = module_for(SEARCH | {"options": {"query_prefix": ""}}, sentence_folder).network.tasks["t"].options
    assert (options.query_prefix, options.passage_prefix) == ("", "the ")


def test_a_resumed_run_keeps_the_encoders_settings_that_it_began_with(sentence_folder):
    new, resumed = (Pretrained(str(sentence_folder), begun_with=config).tokenizer for config in (None, {}))
    assert resumed.pieces(["Red"]) == [[resumed.unknown]] != new.pieces(["Red"])


@pytest.mark.addon("predict", "search")
@pytest.mark.parametrize("name", ["t", "renamed"])
def test_init_from_keeps_the_pooling_and_the_prefixes(module_for, home, tmp_path, name):
    options = {"pooling": "max", "normalize": False, "query_prefix": "where "}
    first = module_for(SEARCH | {"options": options}, home / "bert")
    first.save(tmp_path / "first")
    module_for(SEARCH, name=name, init_from=tmp_path / "first").save(tmp_path / "second")
    (result,) = package.load(tmp_path / "second").predict(name, ["red cat"])
    assert result["prediction"] == pytest.approx(logits(first, "red cat")[0].tolist(), abs=1e-5)


@pytest.mark.addon("search")
def test_offline_the_cached_pooling_is_used_and_an_unknown_one_is_not_guessed(
    module_for, sentence_folder, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    repository, commit = tmp_path / "models--some--encoder", "a" * 40
    snapshot = shutil.copytree(sentence_folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    assert module_for(SEARCH, "some/encoder").network.head("t").pooling == "first" and "cached" not in caplog.text
    (snapshot / "config_sentence_transformers.json").unlink()
    module_for(SEARCH, "some/encoder")
    assert "config_sentence_transformers.json of some/encoder is not cached" in caplog.text
    (snapshot / "modules.json").unlink()  # as `AutoModel` leaves the cache
    with pytest.raises(InputError, match=r"options\.pooling: .*modules\.json is not cached"):
        module_for(SEARCH, "some/encoder")
    (absent := repository / ".no_exist" / commit).mkdir(parents=True)
    (absent / "modules.json").touch()
    assert module_for(SEARCH, "some/encoder").network.head("t").pooling == "mean"


@pytest.mark.addon("search")
@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta", "mpnet"])
def test_a_padding_token_inside_a_text_gives_the_stock_models_states(module_for, tmp_path, family):
    encoder = module_for(SEARCH, encoders.build(family, tmp_path)).network.encoder
    pad, stock = encoder.pretrained.config.pad_token_id, AutoModel.from_pretrained(tmp_path)
    texts = [[7, pad, 8, pad, 9], [pad, 7], [7, 8, 9, 10, 11, 12]]
    padded, batch = hidden_states(encoder, *texts)
    encoder.pack()
    wanted = torch.cat([stock(torch.tensor([each.ids]))[0][0] for each in batch.examples])
    assert torch.allclose(padded, wanted, atol=1e-5)
    assert torch.allclose(hidden_states(encoder, *texts)[0], wanted, atol=1e-5)


@pytest.mark.addon("search")
@pytest.mark.parametrize(
    ("family", "config", "signs"),
    [
        ("bert", {"num_labels": 2}, [-1, 1]),
        ("roberta", {"num_labels": 2, "problem_type": "single_label_classification"}, [-1, 1]),
        ("bert", {"id2label": {0: "Relevant", 1: "Irrelevant"}}, [1, -1]),
        ("bert", {"num_labels": 1, "problem_type": "regression"}, [1]),
        ("qwen3", {"num_labels": 2, "pad_token_id": 0}, [-1, 1]),
    ],
)
def test_a_rerankers_head_is_kept_at_the_pretrained_rate(module_for, tmp_path, family, config, signs):
    folder = encoders.build(family, tmp_path, AutoModelForSequenceClassification, **config)
    module, tokenizer = module_for(RERANK, folder), AutoTokenizer.from_pretrained(folder)
    stock = AutoModelForSequenceClassification.from_pretrained(folder)
    wanted = torch.cat([stock(**tokenizer("red", text, return_tensors="pt")).logits for text in TEXTS])
    assert torch.allclose(logits(module, "red", TEXTS)[:, 0], wanted @ torch.tensor(signs).float(), atol=1e-5)
    assert not module.network.new_parameters()


@pytest.mark.addon("search")
def test_a_head_that_cannot_be_kept_is_named(module_for, tmp_path, caplog):
    folder = encoders.build("bert", tmp_path, AutoModelForSequenceClassification, num_labels=3)
    assert module_for(RERANK, folder).network.new_parameters()
    assert "with the labels ['LABEL_0', 'LABEL_1', 'LABEL_2'], does not fit t." in caplog.text


@pytest.mark.parametrize("trust_code", [False, True])
@pytest.mark.parametrize(
    ("file", "auto_map"),
    [("config.json", {"AutoModel": "own.Model"}), ("tokenizer_config.json", {"AutoTokenizer": ["own.Model"] * 2})],
)
def test_an_encoder_with_code_of_its_own_is_refused(module_for, tmp_path, file, auto_map, trust_code):
    folder = encoders.build("bert", tmp_path)
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit(folder / file, auto_map=auto_map)
    with pytest.raises(InputError, match=f"needs code of its own .`auto_map` in {file}"):
        module_for(CLASSES, folder, trust_code=trust_code)
    Pretrained(str(folder), begun_with={})  # a run that has begun goes on with the stock class
    assert not (tmp_path / "ran").exists()


@pytest.mark.addon("search")
def test_a_decoder_that_is_not_causal_gives_the_mean_of_two_way_states(module_for, tmp_path):
    folder = encoders.build("qwen3", tmp_path / "qwen3", is_causal=False)
    ids = AutoTokenizer.from_pretrained(folder)("old red cat", return_tensors="pt")
    states = AutoModel.from_pretrained(folder)(**ids)[0]
    assert not torch.allclose(states, AutoModel.from_pretrained(folder, is_causal=True)(**ids)[0], atol=0.1)
    wanted = torch.nn.functional.normalize(states.mean(1))
    assert torch.allclose(logits(module_for(SEARCH, folder), "old red cat"), wanted, atol=1e-5)
    with pytest.raises(InputError, match="is_causal=false, which the openai-gpt family ignores"):
        module_for(SEARCH, encoders.build("openai-gpt", tmp_path / "gpt", is_causal=False))


@pytest.mark.addon("lora", "predict")
@pytest.mark.lora
def test_an_adapter_is_merged_into_its_base_model(module_for, home, tmp_path):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=4, target_modules=["query", "value"], init_lora_weights=False)
    adapted = get_peft_model(AutoModel.from_pretrained(home / "bert"), config).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    module_for(CLASSES, tmp_path / "adapter").save(tmp_path / "model")
    states, batch = hidden_states(package.load(tmp_path / "model").network.encoder, [7, 8, 9])
    ids = torch.tensor(batch.ids)[None]
    assert torch.allclose(states, adapted(input_ids=ids)[0][0], atol=1e-5)
    assert not torch.allclose(states, AutoModel.from_pretrained(home / "bert")(ids)[0][0], atol=1e-2)
    edit(tmp_path / "adapter" / "adapter_config.json", target_modules=["query"])
    with pytest.raises(InputError, match=r"has the weight .*value.* which does not fit"):
        module_for(CLASSES, tmp_path / "adapter")


@pytest.mark.addon("lora", "search")
@pytest.mark.lora
def test_an_adapter_brings_its_head(module_for, home, tmp_path):
    from peft import LoraConfig, get_peft_model

    base = AutoModelForSequenceClassification.from_pretrained(home / "bert", num_labels=1)
    adapted = get_peft_model(base, LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)).eval()
    adapted.save_pretrained(tmp_path)
    tokens = AutoTokenizer.from_pretrained(home / "bert")(["red"] * 3, TEXTS, padding=True, return_tensors="pt")
    assert torch.allclose(logits(module_for(RERANK, tmp_path), "red", TEXTS), adapted(**tokens).logits, atol=1e-5)


@pytest.fixture
def case(module_for, tmp_path):
    """Runs a case's `make.py`, and gives its encoder's folder and its untrained module."""

    def build(name):
        folder = shutil.copytree(CASES / name, tmp_path / name)
        runpy.run_path(str(folder / "make.py"))
        keys = yaml.safe_load((folder / "task.yaml").read_text())["tasks"][name]
        return folder / "encoder", module_for(keys | {"train": folder / keys["train"]}, folder / "encoder")

    return build


@pytest.mark.addon("export", "predict")
@pytest.mark.download
def test_the_case_emb_prompts(case, tmp_path):
    from lockstep.addons.export.huggingface import export_task

    folder, module = case("emb_prompts")
    module.save(tmp_path / "model")
    assert_same_vectors(SentenceTransformer(str(folder)), package.load(tmp_path / "model"))
    export_task(module.network, "t", tmp_path / "out", "tiny", {})
    assert SentenceTransformer(str(tmp_path / "out")).prompts == {"query": "query: ", "document": "passage: "}


@pytest.mark.download
def test_the_case_rank_two_label_head(case):
    folder, module = case("rank_two_label_head")
    query = "how do I clean my kettle"
    passages = ["To clean a kettle, follow the kettle leaflet.", "To ship a ladder, follow the ladder leaflet."]
    tokens = AutoTokenizer.from_pretrained(folder)([query] * 2, passages, padding=True, return_tensors="pt")
    wanted = AutoModelForSequenceClassification.from_pretrained(folder)(**tokens).logits.diff()
    assert torch.allclose(logits(module, query, passages), wanted, atol=1e-5) and wanted[0] > 1 and wanted[1] < -1


@pytest.mark.addon("lora")
@pytest.mark.download
@pytest.mark.lora
def test_the_case_peft_adapter(case):
    from peft import PeftModel

    folder, module = case("peft_adapter")
    states, batch = hidden_states(module.network.encoder, [2000, 3000, 4000])
    adapted = PeftModel.from_pretrained(AutoModel.from_pretrained("google/bert_uncased_L-2_H-128_A-2"), folder)
    assert torch.allclose(states, adapted(input_ids=torch.tensor(batch.ids)[None])[0][0], atol=1e-5)
