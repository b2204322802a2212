"""The kinds `embedding` and `ranking`, against sentence-transformers and ir-measures."""

import json
import subprocess
import sys

import ir_measures
import numpy as np
import pytest
import torch
from ir_measures import AP, RR, R, nDCG

import lockstep as package
from lockstep import MultiTaskDataModule, MultiTaskModule
from lockstep.addons.search.query import ranks_of
from lockstep.distributed.ranks import Ranks
from lockstep.errors import InputError
from lockstep.step.loss import StepLoss
from lockstep.tasks.batch import Batch
from tests.addons.search.contract import every_format
from tests.support import search

TEXTS = ["the red cat", "where is the very old dog walking", "lima"]
CANDIDATES = ["a red dog", "the old cat near paris", "oslo"]


@pytest.fixture(scope="module")
def run(lockstep, home):
    return lockstep.train(search.write(home), "trainer.max_steps=30", "optim.lr=3e-3", "optim.head_lr_factor=3")


@pytest.fixture(scope="module")
def model(run):
    return package.load(run.dir)


def data_for(home, rows, encoder=None, batch=None, **keys):
    task = {"kind": "embedding", "train": rows, "text": list(rows[0])} | keys
    return MultiTaskDataModule({"t": task}, encoder or home / "bert", cache_dir=home / "cache", **batch or {})


@pytest.mark.parametrize("micro_batch_size", [None, 2])
def test_the_loss_and_its_gradients_are_those_of_sentence_transformers(home, micro_batch_size):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    columns = {key: [f"{word} {tail}" for word in search.TOPICS] for key, tail in zip("qpn", CANDIDATES, strict=True)}
    rows = [dict(zip(columns, texts, strict=True)) for texts in zip(*columns.values(), strict=True)]
    data = data_for(home, rows, batch={"micro_batch_size": micro_batch_size})
    network = MultiTaskModule(data, dropout=0.0).network.double()
    network.encoder.pack()
    ((step, *_),) = data.train_dataloader()
    passes = []
    network.encoder.register_forward_hook(lambda *_: passes.append(1))
    loss_of = StepLoss(network, step, Ranks(), seed=0)
    loss_of.look_ahead(list(step), hold_first=True)
    loss = sum(map(loss_of, step))
    loss.backward()
    assert len(passes) == (5 if micro_batch_size else 1)  # what fits at once is not computed twice

    theirs = SentenceTransformer(str(home / "bert"), device="cpu").double().eval()
    wanted = MultipleNegativesRankingLoss(theirs)([theirs.preprocess(texts) for texts in columns.values()], None)
    wanted.backward()
    assert float(loss.detach()) == pytest.approx(float(wanted.detach()), abs=1e-10)
    for name, parameter in network.encoder.model.named_parameters():
        assert torch.allclose(parameter.grad, theirs[0].auto_model.get_parameter(name).grad, rtol=0, atol=1e-10), name


def test_a_copy_of_a_positive_and_another_positive_of_the_same_query_are_no_negatives(home):
    pairs = [("red", "a cat"), ("blue", "a cat"), ("red", "a dog"), ("green", "oslo")]
    feed = data_for(home, [{"q": q, "p": p} for q, p in pairs], options={"scale": 1}).splits["train"]["t"]
    vectors = torch.nn.functional.normalize(torch.randn(8, 5, generator=torch.Generator().manual_seed(0)).double())
    scores = vectors[::2] @ vectors[1::2].T
    rivals = [[0, 3], [1, 2, 3], [2, 3], [0, 1, 2, 3]]
    wanted = sum(scores[row, own].logsumexp(0) - scores[row, row] for row, own in enumerate(rivals))
    assert torch.isclose(feed.task.loss(vectors, Batch([feed.file[row] for row in range(4)])), wanted)


def measured(measures, grades, scores):
    found = ir_measures.calc_aggregate(measures.values(), grades, scores)
    return {name: pytest.approx(found[measure], abs=1e-9) for name, measure in measures.items()}


@pytest.mark.addon("predict")
def test_retrieval_scores_rank_all_distinct_passages_as_ir_measures_does(run, model):
    rows = search.rows("search", "val")
    queries, passages = list({row["q"] for row in rows}), list({text for row in rows for text in (row["p"], *row["n"])})
    sides = [model.predict("search", queries), model.predict("search", passages, role="passage")]
    cosines = np.inner(*([result["prediction"] for result in side] for side in sides))
    grades = {query: {row["p"]: 1 for row in rows if row["q"] == query} for query in queries}
    scores = {
        query: dict(zip(passages, row.tolist(), strict=True)) for query, row in zip(queries, cosines, strict=True)
    }
    wanted = measured({"ndcg": nDCG @ 10, "mrr": RR @ 10, "recall": R @ 10}, grades, scores)
    assert {name: run.metrics["val"]["search"][name] for name in wanted} == wanted
    assert 0 < run.metrics["val"]["search"]["recall"] < 1


@pytest.mark.addon("predict")
def test_reranking_scores_are_those_of_ir_measures(run, model):
    grades, scores = {}, {}
    for number, row in enumerate(rows := search.rows("rerank", "val")):
        grades.setdefault(str(row["id"]), {})[str(number)] = row["label"]
    for query, own in grades.items():
        (result,) = model.predict("rerank", [(rows[int(min(own))]["q"], [rows[int(each)]["c"] for each in own])])
        scores[query] = dict(zip(own, result["relevance"], strict=True))
    wanted = measured({"map": AP, "mrr": RR}, grades, scores)
    assert {name: run.metrics["val"]["rerank"][name] for name in wanted} == wanted


@pytest.mark.addon("predict")
def test_multiple_choice_is_scored_by_accuracy_and_learns(run, model):
    rows = search.rows("choose", "val")
    right = [
        result["prediction"] == str(row["label"])
        for row, result in zip(rows, model.predict("choose", rows), strict=True)
    ]
    assert run.metrics["val"]["choose"]["accuracy"] == pytest.approx(np.mean(right))
    assert np.mean(right) > 0.6


def test_a_tie_or_a_nan_counts_against_the_relevant_item():
    assert ranks_of(np.ones(2), np.ones(3)).tolist() == [4, 5]
    assert ranks_of(np.array([np.nan]), np.zeros(3)).tolist() == [4]


def test_the_loss_of_a_list_is_cross_entropy_against_its_shares_of_relevance(home):
    rows = [{"q": "red", "c": CANDIDATES, "label": [3, 0, 1]}, {"q": "blue", "c": CANDIDATES[:2], "label": [-1, 1]}]
    feed = data_for(home, rows, kind="ranking", text=["q", "c"]).splits["train"]["t"]
    logits = torch.tensor([0.3, -1.0, 2.0, 0.5, 0.1])
    wanted = torch.nn.functional.cross_entropy(logits[:3], torch.tensor([0.75, 0, 0.25])) - logits[3:].log_softmax(0)[1]
    assert torch.isclose(feed.task.loss(logits[:, None], Batch([feed.file[0], feed.file[1]])), wanted)


@pytest.mark.parametrize(("labels", "names"), [([0, 1], "012"), ([3, 1], "123"), (["B", "A"], "ABC")])
def test_choices_are_numbered_as_the_data_shows(home, labels, names):
    rows = [dict(zip("qabc", ["red", *CANDIDATES], strict=True), label=label) for label in labels]
    feed = data_for(home, rows, kind="ranking", text=[*"qabc"]).splits["train"]["t"]
    assert feed.file[0].target == [float(name == str(labels[0])) for name in names]


PAIR = {"q": "red", "c": "a cat"}


@pytest.mark.parametrize(
    ("rows", "keys", "message"),
    [
        ([PAIR], {"text": "q"}, r"embedding reads \[query, positive\]"),
        ([PAIR | {"n": "a", "l": 1}], {"text": [*"qcn"], "label": "l"}, "label: it judges pairs"),
        ([PAIR | {"l": 0}], {"text": [*"qc"], "label": "l"}, "label: no training row has a label above 0"),
        (
            [PAIR],
            {"options": {"pooling": "sum"}},
            "options.pooling is 'sum'; it should be 'mean', 'first'",
        ),
        ([PAIR], {"options": {"query_prefix": ["Q"]}}, "options.query_prefix is .* It is a text in quotes, such as"),
        ([PAIR | {"b": "x", "d": "y", "label": 1}], {"kind": "ranking", "text": [*"qcbd"]}, "names of the 3 choices"),
        ([PAIR | {"label": 1}, PAIR | {"label": None}], {"kind": "ranking", "text": [*"qc"]}, "some have none"),
        ([{"q": "red", "c": CANDIDATES, "label": 1}], {"kind": "ranking", "text": [*"qc"]}, "3 candidates, but 1"),
    ],
)
def test_what_cannot_work_is_refused(home, rows, keys, message):
    with pytest.raises(InputError, match=message):
        data_for(home, rows, **keys)


LOADER = """
import json, sys
from sentence_transformers import CrossEncoder, SentenceTransformer
folder, (texts, candidates) = sys.argv[1], json.loads(sys.argv[2])
vectors, ranker = SentenceTransformer(f"{folder}/search"), CrossEncoder(f"{folder}/rerank")
found = [vectors.encode(texts), vectors.encode_document(texts), ranker.predict([(texts[0], c) for c in candidates])]
assert "lockstep" not in sys.modules
print(json.dumps([each.tolist() for each in found]))
"""


def answers(model):
    vectors = [[r["prediction"] for r in model.predict("search", TEXTS, role=role)] for role in ("query", "passage")]
    return [*vectors, model.predict("rerank", [(TEXTS[0], *CANDIDATES)])[0]["relevance"]]


@pytest.mark.addon("export", "predict")
def test_exports_give_the_same_vectors_and_scores_without_lockstep(lockstep, run, model, tmp_path):
    lockstep.run("export", f"output={tmp_path}", run_dir=run.dir)
    command = [sys.executable, "-c", LOADER, tmp_path, json.dumps([TEXTS, CANDIDATES])]
    found = json.loads(subprocess.run(command, capture_output=True, check=True).stdout.splitlines()[-1])
    for theirs, ours in zip(found, answers(model), strict=True):
        assert np.abs(np.subtract(theirs, ours)).max() < 1e-5
    assert found[0] != found[1]


@pytest.mark.addon("predict")
@pytest.mark.parametrize(("pooling", "normalized"), [("cls", False), ("max", True)])
def test_an_encoders_own_pooling_is_followed_and_saved(home, tmp_path, pooling, normalized):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer

    encoder = Transformer(str(home / "bert"))
    size = encoder.auto_model.config.hidden_size
    theirs = SentenceTransformer(modules=[encoder, Pooling(size, pooling), *[Normalize()] * normalized])
    theirs.save(str(tmp_path / "st"))
    MultiTaskModule(data_for(home, [PAIR], tmp_path / "st")).save(tmp_path / "model")
    ours = [result["prediction"] for result in package.load(tmp_path / "model").predict("t", TEXTS)]
    assert np.abs(theirs.encode(TEXTS) - ours).max() < 1e-5
    SentenceTransformer(modules=[encoder, Pooling(size, pooling), Dense(size, 4)]).save(str(tmp_path / "dense"))
    with pytest.raises(InputError, match="has a Dense layer"):
        MultiTaskModule(data_for(home, [PAIR], tmp_path / "dense"))


@pytest.mark.addon("export", "predict")
@pytest.mark.onnx
def test_onnx_gives_the_same_vectors_and_scores(lockstep, run, model, tmp_path):
    lockstep.run("export", "format=onnx", f"output={tmp_path / 'graph'}", run_dir=run.dir)
    for theirs, ours in zip(answers(package.load(tmp_path / "graph")), answers(model), strict=True):
        assert np.abs(np.subtract(theirs, ours)).max() < 1e-4


@pytest.mark.addon("predict")
def test_a_file_is_predicted_by_query_and_by_role(lockstep, run, model, tmp_path):
    lines = [f"{TEXTS[0]},{text},{text},{number}" for number, text in enumerate(CANDIDATES)]
    (tmp_path / "in.csv").write_text("\n".join(["q,c,p,doc", *lines]))
    output = tmp_path / "out.jsonl"
    lockstep.run(
        "predict", f"input={tmp_path / 'in.csv'}", f"output={output}", "keep=doc", "role=passage", run_dir=run.dir
    )
    found = [json.loads(line) for line in output.read_text().splitlines()]
    assert found[0]["tasks"]["rerank"]["relevance"] == pytest.approx(answers(model)[2], abs=1e-5)
    for line, wanted in zip(found, model.predict("search", CANDIDATES, role="passage"), strict=True):
        assert line["tasks"]["search"]["prediction"] == pytest.approx(wanted["prediction"], abs=1e-5)


@pytest.mark.addon("predict", "report")
def test_the_report_quotes_the_candidate_that_was_wrongly_chosen(run, model):
    rows, page = search.rows("rerank", "val"), (run.dir / "report.html").read_text()
    lists = [[row for row in rows if row["id"] == query] for query in {row["id"] for row in rows}]
    results = model.predict("rerank", [(own[0]["q"], [row["c"] for row in own]) for own in lists])
    chosen = [own[result["prediction"]] for own, result in zip(lists, results, strict=True)]
    assert any(row["q"] in page and row["c"] in page for row in chosen if not row["label"])
    assert "ndcg" in page


@pytest.mark.addon("doctor")
def test_doctor_finds_no_fault(lockstep, tmp_path):
    output = lockstep.run("doctor", *lockstep.defaults, every_format(tmp_path)).output
    assert "No faults." in output
    assert "tokens 1: [CLS] the red cat [SEP]" in output
