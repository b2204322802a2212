"""The files that people have for search and ranking, from the task file to the rows, the loss and the scores.

The files in tests/cases have model-written rows.
"""

import csv
import json
import re
import shutil
from pathlib import Path

import ir_measures
import numpy as np
import pytest
import torch
import yaml
from ir_measures import AP, RR, P, nDCG
from tokenizers import Tokenizer as Core
from tokenizers import models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from lockstep.addons.search.query import score_of
from lockstep.data.cache import Cache
from lockstep.data.prepare import Preparer, unlabelled_docs
from lockstep.errors import InputError
from lockstep.tasks.batch import Batch
from lockstep.tasks.labels import Decisions
from lockstep.tasks.spec import TaskSpec
from lockstep.tasks.tokenizer import Tokenizer
from tests.readers.reading import docs_in, jsonl, reader_of
from tests.support import corpus

CASES = Path(__file__).parents[2] / "cases"
LOOKUPS = {"queries": "queries.jsonl", "corpus": "corpus.jsonl"}
KETTLE = "Kettle care To clean a kettle, follow the kettle leaflet."


@pytest.fixture(scope="module")
def tokenizer():
    """It knows every word of the cases, so different texts have different tokens."""
    files = [file for pattern in ("emb_*/*.*", "rank_*/*.*") for file in CASES.glob(pattern) if file.is_file()]
    words = sorted({word for file in files for word in re.findall(r"\w+", file.read_text(errors="ignore"))})
    core = Core(models.WordLevel({word: at for at, word in enumerate(["[UNK]", *words])}, "[UNK]"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    return Tokenizer(PreTrainedTokenizerFast(tokenizer_object=core, unk_token="[UNK]", pad_token="[UNK]"))


@pytest.fixture
def case(tokenizer, tmp_path):
    """The training and the validation feed of a case's task, with no model."""

    def feeds(name, task=None, root=None, **changes):
        keys = yaml.safe_load((CASES / name / "task.yaml").read_text())["tasks"][task or name]
        preparer = Preparer(root or CASES / name, Cache(tmp_path / "cache"), 0)
        splits = preparer.splits({"t": preparer.task("t", TaskSpec(**keys | changes), tokenizer, Decisions(48))})
        return splits["train"]["t"], splits["val"].get("t")

    return feeds


def table(name, file):
    return list(csv.DictReader((CASES / name / file).read_text().splitlines()))


def records(name, file):
    return [json.loads(line) for line in (CASES / name / file).read_text().splitlines()]


def candidates(doc):
    return [candidate.text for candidate in doc.candidates]


def values(feed):
    """Each query, with its candidates and their grades."""
    return [(doc.text, candidates(doc), [grade for _, grade in doc.candidates]) for doc in feed.docs]


def whole(feed):
    return Batch([feed.file[row] for row in range(len(feed))])


def scores(feed, logits):
    task, batch = feed.task, whole(feed)
    found = {"loss": float(task.loss(logits, batch)) / batch.weight}
    for name, metric in task.metrics().items():
        metric.set_dtype(torch.float64)
        metric.update(*task.metric_inputs(logits, batch))
        found[name] = float(metric.compute())
    return found


def bags_of_words(feed, ignoring=()):
    """A model that counts words, so a text is nearest to itself, and then to its paraphrase."""
    batch, vocabulary = whole(feed), feed.task.tokenizer.pretrained.get_vocab()
    bags = np.array([np.bincount(ids, minlength=len(vocabulary)) for ids in np.split(batch.ids, batch.starts[1:])])
    bags[:, [vocabulary[word] for word in ignoring]] = 0
    return torch.tensor(bags, dtype=torch.float64)


# Embedding


def test_only_the_pairs_with_label_1_are_positives(case, caplog):
    train, val = case("emb_pair_labels", "labelled", label="label")
    assert whole(train).weight == 12
    assert scores(val, bags_of_words(val))["ndcg"] == 1
    assert "column" not in caplog.text


@pytest.mark.parametrize(("task", "column"), [("labelled", "label"), ("scored", "score")])
def test_an_unused_label_column_is_named(case, caplog, task, column):
    train, _ = case("emb_pair_labels", task, text=["sentence1", "sentence2"])
    assert whole(train).weight == 24
    assert f"set tasks.t.label={column}." in caplog.text


def test_a_held_out_share_has_its_part_of_the_positives(case):
    assert [whole(feed).weight for feed in case("emb_pair_labels", "labelled", label="label", val=0.5)] == [6, 6]


def test_a_querys_pairs_with_label_0_are_its_hard_negatives(case):
    train, _ = case("rank_scattered_groups", kind="embedding", label="label", group=None)
    assert [(len(passages), sum(grades)) for _, passages, grades in values(train)] == [(4, 1)] * 16
    assert whole(train).weight == 16


def test_scores_are_no_text_and_as_labels_give_the_cosent_loss(case):
    from sentence_transformers.sentence_transformer.losses import CoSENTLoss

    with pytest.raises(InputError, match=r"the column 'score' in `text` holds numbers.*`label: score`"):
        case("emb_pair_labels", "scored")
    train, _ = case("emb_pair_labels", "scored", text=["sentence1", "sentence2"], label="score")
    vectors = torch.randn(48, 5, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    labels = torch.tensor([float(row["score"]) for row in table("emb_pair_labels", "scored.csv")])
    wanted = CoSENTLoss(None).compute_loss_from_embeddings([vectors[::2], vectors[1::2]], labels)
    assert scores(train, vectors)["loss"] == pytest.approx(float(wanted))
    assert train.task.metric == "spearman"
    assert scores(train, bags_of_words(train))["pearson"] > 0.95


@pytest.mark.parametrize("options", [{}, {"query_prefix": "first ", "passage_prefix": "second "}])
def test_a_querys_own_text_is_no_candidate_and_no_negative(case, options):
    _, val = case("emb_both_ways", options=options)
    found = scores(val, bags_of_words(val, ignoring=["first", "second", "do", "can"]))
    assert (found["ndcg"], found["mrr"]) == (1, 1)
    assert found["loss"] < 0.2


@pytest.mark.parametrize("kind", ["embedding", "ranking"])
@pytest.mark.parametrize("form", ["as it is", "printed", "by key"])
def test_a_titled_passage_is_its_title_a_space_and_its_text(case, tmp_path, kind, form):
    def file(name, change):
        rows = records("emb_titled_passages", "train.jsonl")
        rows = [row | {key: change(row[key]) for key in ("positives", "negatives")} for row in rows]
        return str(corpus.write_rows(tmp_path / name, rows))

    forms = {"as it is": list, "printed": repr, "by key": lambda cell: {key: [cell[0][key]] for key in cell[0]}}
    plain = file("plain.jsonl", lambda cell: [f"{each['title']} {each['text']}" for each in cell])
    feeds = [case("emb_titled_passages", kind=kind, train=each)[0] for each in (plain, file("a.jsonl", forms[form]))]
    assert [text for text, grade in next(iter(feeds[1].docs)).candidates if grade] == [KETTLE]
    assert whole(feeds[0]).same_tokens(whole(feeds[1]))


def test_ids_are_looked_up_and_queries_are_ranked_against_the_whole_corpus(case):
    train, val = case("emb_qrels", **LOOKUPS)
    assert (len(train), len(whole(train).lengths)) == (14, 28)
    assert values(train)[0] == ("how do I clean my kettle", [KETTLE], [1])
    texts = [text for doc in val.docs for text in (doc.text, *candidates(doc))]
    assert (len(val), len(texts), len(set(texts))) == (6, 30, 30)

    vectors = torch.randn(30, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    vector = dict(zip(texts, torch.nn.functional.normalize(vectors), strict=True))
    passages = [f"{row['title']} {row['text']}" for row in records("emb_qrels", "corpus.jsonl")]
    grades = {query: {own[0]: 1} for query, own, _ in values(val)}
    run = {query: {text: float(vector[query] @ vector[text]) for text in passages} for query in grades}
    assert scores(val, vectors)["ndcg"] == pytest.approx(
        ir_measures.calc_aggregate([nDCG @ 10], grades, run)[nDCG @ 10]
    )


@pytest.mark.parametrize("keys", [{}, {"queries": "queries.jsonl"}, {"kind": "ranking", "label": "score"}])
def test_ids_alone_are_refused(case, tmp_path, keys):
    if "kind" in keys:  # a ranker needs a negative
        (tmp_path / "a.tsv").write_text("query-id\tcorpus-id\tscore\nq1\td1\t1\nq1\td2\t0\n")
        keys = keys | {"train": str(tmp_path / "a.tsv")}
    with pytest.raises(
        InputError, match=r"-id' holds ids, such as '[qd]\d+', and not texts. Set `queries` and `corpus`"
    ):
        case("emb_qrels", **keys)


def test_judgements_in_other_layouts(case, tmp_path, caplog):
    root = shutil.copytree(CASES / "emb_qrels", tmp_path / "data")
    (root / "collection.tsv").write_text("7\ta kettle\n8\ta tent\n9\ta lamp\n")
    files = {
        "beir.tsv": "query-id\tcorpus-id\tscore\nq0\t7\t2\nq1\t9\t1\nq0\t8\t0\n",
        "trec.txt": "q0 0 7 2\nq1 0 9 1\nq0 0 8 0\n",
        "pairs.csv": "query-id,corpus-id\nq0,7\nq1,9\n",
        "triples.tsv": "q0\t7\t8\n",
        "unknown.csv": "query-id,corpus-id\nq0,7\nq1,6\n",
    }
    for name, content in files.items():
        (root / name).write_text(content)

    def first(file, **keys):
        lookups = LOOKUPS | {"corpus": "collection.tsv"}
        return values(case("emb_qrels", root=root, train=file, val=None, **lookups, **keys)[0])[0][1:]

    assert first("beir.tsv") == first("beir.tsv", kind="ranking", label="score") == (["a kettle", "a tent"], [2, 0])
    assert first("trec.txt", text=[0, 2], label=3, delimiter="space") == first("beir.tsv")
    assert first("pairs.csv") == (["a kettle"], [1])
    assert first("triples.tsv", text=[0, 1, 2]) == (["a kettle", "a tent"], [1, 0])
    assert "column" not in caplog.text
    with pytest.raises(InputError, match=r"unknown.csv, line 3: the id '6' is not in collection.tsv"):
        first("unknown.csv")


def test_a_changed_corpus_changes_the_data(case, tmp_path):
    root = shutil.copytree(CASES / "emb_qrels", tmp_path / "data")
    before, _ = case("emb_qrels", root=root, **LOOKUPS)
    (root / "corpus.jsonl").write_text((root / "corpus.jsonl").read_text().replace("Kettle care", "Kettle"))
    assert not whole(before).same_tokens(whole(case("emb_qrels", root=root, **LOOKUPS)[0]))


@pytest.mark.addon("update")
def test_a_kept_task_finds_its_texts_from_any_folder(case, tmp_path):
    from lockstep.addons.update.earlier_data import restore_keys

    task = case("emb_qrels", **LOOKUPS)[0].task
    restore_keys(task, {"seed": 0, "tasks": {"t": task.spec.model_dump(exclude_defaults=True)}}, CASES / "emb_qrels")
    assert len(Preparer(tmp_path, Cache(tmp_path / "cache"), 0).splits({"t": task})["val"]["t"]) == 6


@pytest.mark.addon("predict")
def test_a_model_that_was_trained_by_ids_predicts_on_texts(case, tmp_path):
    from lockstep.addons.predict.inputs import queries_of

    task = case("emb_qrels", **LOOKUPS)[0].task.in_role("passage")
    assert [doc.text for doc in unlabelled_docs(task, "corpus.jsonl", CASES / "emb_qrels")][3] == KETTLE
    assert queries_of({"t": task}, records("emb_qrels", "corpus.jsonl"), True)[3]["t"].text == KETTLE
    (tmp_path / "in.txt").write_text("a kettle, or two\n")
    assert [doc.text for doc in unlabelled_docs(task, "in.txt", tmp_path)] == ["a kettle, or two"]


# Ranking


@pytest.mark.addon("distil", "predict")
def test_triplets_are_lists_of_candidates(case):
    from lockstep.addons.predict.inputs import queries_of

    train, val = case("rank_triplets")
    assert [each.target for each in whole(train).examples] == [[1, 0, 0]] * 16
    assert (len(val), val.task.metric) == (8, "map")
    assert scores(val, torch.tensor([[1.0], [2.0], [0.0]] * 8).double())["map"] == 0.5
    task, record = train.task, records("rank_triplets", "train.jsonl")[0]
    wanted = record["pos"] + record["neg"]
    docs = [query["t"] for query in queries_of({"t": task}, [record, (record["query"], wanted)], True)]
    docs += [next(iter(unlabelled_docs(task, "train.jsonl", CASES / "rank_triplets")))]
    docs += [next(iter(train.docs)).unlabelled()]  # as a teacher reads it
    assert list(map(candidates, docs)) == [wanted] * 4


def test_triplets_with_no_negatives_are_refused(case, tmp_path):
    file = str(corpus.write_rows(tmp_path / "a.jsonl", [{"query": "a b", "pos": ["c"], "neg": []}]))
    with pytest.raises(InputError, match=r"have nothing to rank: .* Check the negatives' columns"):
        case("rank_triplets", train=file, val=None)


def test_choices_are_not_taken_for_triplets(case, tmp_path):
    file = str(corpus.write_rows(tmp_path / "a.jsonl", [{"q": "a b", "pos": "c", "neg": "d", "x": "e", "y": "f"}]))
    with pytest.raises(InputError, match="set `label` to a column"):
        case("rank_triplets", train=file, val=None, text=["q", "x", "y"])
    assert len(case("rank_triplets", train=file, val=None, text=["q", "x", "y"], options={"triplets": True})[0]) == 1
    file = str(corpus.write_rows(tmp_path / "b.jsonl", [{"query": "a b", "pos": "c", "neg": "d", "label": 1}]))
    with pytest.raises(InputError, match="has a label column"):
        case("rank_triplets", train=file, val=None)


@pytest.mark.parametrize("group", ["qid", None])
def test_a_querys_rows_are_gathered_wherever_they_stand(case, group):
    train, val = case("rank_scattered_groups", group=group)
    assert (len(train), train.survey.skipped, len(val)) == (16, 0, 8)
    assert {len(each.target) for each in whole(train).examples} == {4}
    in_order = case("rank_scattered_groups", group=group, val="val_sorted.csv")[1]
    found = [scores(feed, bags_of_words(feed).cumsum(1).sum(1, keepdim=True) / 100) for feed in (val, in_order)]
    assert found[0] == pytest.approx(found[1], abs=1e-12)
    with pytest.raises(InputError, match=r"train.csv, line 18: the query 'how do I clean my kettle' comes back"):
        case("rank_scattered_groups", group=group, streaming=True)


def test_a_query_may_span_files_that_number_their_queries_alike(case, tmp_path):
    (tmp_path / "a.csv").write_text("qid,query,passage,label\n0,a kettle,x,1\n1,a tent,y,1\n1,a tent,u,0\n")
    (tmp_path / "b.csv").write_text("qid,query,passage,label\n0,a kettle,z,0\n1,a lamp,w,1\n1,a lamp,v,0\n")
    train, _ = case("rank_scattered_groups", root=tmp_path, train="*.csv", val=None)
    assert values(train) == [
        ("a kettle", ["x", "z"], [1, 0]),
        ("a tent", ["y", "u"], [1, 0]),
        ("a lamp", ["w", "v"], [1, 0]),
    ]


def test_whole_lists_with_the_same_question_stay_apart(case, tmp_path):
    corpus.write_rows(tmp_path / "a.jsonl", [{"query": "Which is right?", "passage": [*"ab"], "label": [0, 1]}] * 3)
    assert len(case("rank_scattered_groups", root=tmp_path, train="a.jsonl", val=None, group=None)[0]) == 3


def test_grades_are_scored_by_graded_ndcg(case):
    _, val = case("rank_grades")
    perfect = torch.tensor(whole(val).target)[:, None]
    assert (val.task.metric, scores(val, perfect)["ndcg"]) == ("ndcg", 1)
    found = scores(case("rank_grades", val="val_reversed.csv")[1], perfect)
    assert (round(found["ndcg"], 3), found["accuracy"], found["map"] < 0.5) == (0.722, 0, True)


@pytest.mark.parametrize(("options", "least"), [({}, 3), ({"relevant_from": 5}, 5)])
def test_graded_scores_are_those_of_ir_measures(case, options, least):
    _, val = case("rank_grades", options=options)
    logits = torch.randn(40, 1, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    grades, run = {}, {}
    for row, logit in zip(table("rank_grades", "val.csv"), logits, strict=True):
        grades.setdefault(row["qid"], {})[row["passage"]] = int(row["grade"])
        run.setdefault(row["qid"], {})[row["passage"]] = float(logit)
    measures = {"ndcg": nDCG, "map": AP(rel=least), "mrr": RR(rel=least), "accuracy": P(rel=least) @ 1}
    wanted, found = ir_measures.calc_aggregate(measures.values(), grades, run), scores(val, logits)
    assert {name: found[name] for name in measures} == pytest.approx({n: wanted[m] for n, m in measures.items()})


def test_a_constant_model_gets_the_worst_ndcg():
    grades = np.array([3.0, 5, 1, 4, 2])
    assert score_of("ndcg", np.zeros(5), grades) == score_of("ndcg", -grades, grades)


@pytest.mark.parametrize("kind", ["ranking", "embedding"])
def test_a_record_without_its_grade_has_no_label(tmp_path, kind):
    content = jsonl({"q": "a", "p": ["b", "e"], "grade": [1, 0]}, {"q": "c", "p": "d"})
    found = docs_in(tmp_path / "a.jsonl", content, reader_of(kind, text=["q", "p"], label="grade"))
    assert [doc.meta.labelled for doc in found] == [True, False]


def test_tagged_words_are_not_read_as_pairs(tmp_path):
    with pytest.raises(InputError, match="is CoNLL, which has a tag per word"):
        docs_in(tmp_path / "a.conll", "see O\nRome B-LOC\n", reader_of("embedding", text=[0, 1]))
