"""Entities wherever they lie: beside marks, inside words, in any script, and at a window's edge."""

import json
from itertools import pairwise

import numpy as np
import pytest
import torch
import yaml

import lockstep as package
from lockstep.addons.raw_text.marked_spans import tags_over
from lockstep.doc import Doc, Span
from lockstep.errors import InputError
from lockstep.storage.saved_model import record_of, task_from
from lockstep.tasks.base import examples_of
from lockstep.tasks.batch import Batch
from tests.support import corpus
from tests.support.feeds import CASES, guess, sentence
from tests.support.word_tagger import WORD_TAGGER


def perfect_logits(task, example):
    return 20 * torch.eye(task.outputs, dtype=torch.float64)[np.array(example.target, int)]


def entities_in(text, feed):
    """What a tagger finds in `text` if it gives the tags that it learnt for the first training row."""
    task = feed.task
    batch = Batch(examples_of(task, [Doc((text,))]))
    # After tokenised training data, a text has two readings. The entities come from the one with the number 1.
    for_entities = np.full(len(batch.picks), True) if task.raw_text else batch.target == 1
    assert for_entities.sum() == len(feed.file[0].picks)
    logits = torch.zeros(len(batch.picks), task.outputs, dtype=torch.float64)
    logits[for_entities] = perfect_logits(task, feed.file[0])
    result = task.result(*task.decode(logits, batch))
    return [(each["text"], each["label"]) for each in result["entities"]]


@pytest.mark.parametrize(
    ("tagged", "text", "entity"),
    [
        ("arrive d' Orléans/B-X", "arrive d\u2019Orléans", "Orléans"),
        ("L' Italie/B-X gagne", "L'Italie gagne", "Italie"),
        ("dell ' Italia/B-X", "dell'Italia", "Italia"),
        ("Ankara/B-X 'da kar", "Ankara'da kar", "Ankara"),
        ("an Oslo/B-X - based firm", "an oslo-based firm", "oslo"),
        ("an Oslo-based/B-X firm", "an Oslo-based firm", "Oslo-based"),
        ("ex - Jean-Pierre/B-X", "ex-Jean-Pierre", "Jean-Pierre"),
        ("O'Brien/B-X 's dog", "O'Brien's dog", "O'Brien"),
        ("森川/B-X さん は", "森川さんは", "森川"),
        ("で 北/B-X 白島/E-X へ", "で北白島へ", "北白島"),
        ("で スタバ/S-X へ", "でスタバへ", "スタバ"),
        ("去 北/B-X 京/I-X", "去北京", "北京"),
        ("在 1/B-X 9/I-X 8/I-X 7/I-X 年/I-X", "在1987年", "1987年"),
        ("用 i/B-X P/I-X a/I-X d/I-X 看", "用iPad看", "iPad"),
        ("看 《/B-X 家/I-X 》/I-X 吧", "看《家》吧", "《家》"),
        ("ไป กรุงเทพ/X วันนี้", "ไปกรุงเทพวันนี้", "กรุงเทพ"),
        ("한도리/B-X 는 일한다", "한도리는 일한다", "한도리"),
        ("גר ב ברלין/B-X", "גר בברלין", "ברלין"),
    ],
)
def test_raw_text_is_cut_as_the_corpus_was(feed_of, tagged, text, entity):
    record = sentence(tagged)
    feed = feed_of("tagging", [record] * 2)
    assert entities_in(text, feed) == [(entity, "X")]
    (decoded,) = feed.task.decode(perfect_logits(feed.task, feed.file[0]), Batch([feed.file[0]]))
    assert decoded.tags == feed.task.true_doc(feed.file[0].doc).tags == record["tags"]


@pytest.mark.parametrize(
    ("text", "entity"),
    [
        ("가람포에서 일한다", "가람포"),
        ("asuu Turussa nyt", "Turu"),
        ("גר בירושלים", "ירושלים"),
        ("في وباريس", "باريس"),
        ("at 7pm", "7"),
    ],
)
def test_a_span_inside_a_word_is_learnt_and_found(feed_of, caplog, text, entity):
    start = text.index(entity)
    records = [{"text": text, "label": [[start, start + len(entity), "X"]]}] * 2
    feed = feed_of("tagging", records)
    assert entities_in(text, feed) == [(entity, "X")] and "inside a word" not in caplog.text
    task, example = feed.task, feed.file[0]
    assert task.metrics()["f1"](*task.metric_inputs(perfect_logits(task, example), Batch([example]))) == 1
    assert entities_in(text, feed_of("tagging", records, of_kind={"cuts": []})) != [(entity, "X")]


def test_korean_words_fall_into_syllables_only_if_their_endings_are_many(feed_of, caplog):
    def parts(*endings):
        records = [{"text": f"가람포{ending} 간다", "label": [[0, 3, "X"]]} for ending in endings]
        doc = Doc(("가람포에서 간다",))
        return doc.text_at(feed_of("tagging", records).task.words_of(doc))

    assert parts("에서", "에서", "의", "의") == ["가람포", "에서", "간다"]
    assert parts("에서", "까지", "의", "로") == list("가람포에서간다") and "inside a word" not in caplog.text


def test_raw_text_is_read_as_its_list_of_characters_after_a_corpus_with_one_per_line(prepare):
    task = prepare(CASES / "chinese_digits", kind="tagging", train="train.bio")["train"]["t"].task
    for line in (CASES / "chinese_digits" / "expected.jsonl").read_text().splitlines():
        row = json.loads(line)
        text, spans = row["text"], [(row["text"].index(name), name, kind) for name, kind in row["entities"]]
        tags = tags_over(list(pairwise(range(len(text) + 1))), [Span(at, at + len(n), kind) for at, n, kind in spans])
        (raw,), (listed,) = (examples_of(task, [doc]) for doc in (Doc((text,)), Doc.from_words(list(text))))
        assert raw.ids == listed.ids and raw.picks[::2] == listed.picks
        logits = 20 * torch.eye(task.outputs).double()[[task.labels.ids[tag] for tag in tags]].repeat_interleave(2, 0)
        result = task.result(*task.decode(logits, Batch([raw])))
        assert [[each["text"], each["label"]] for each in result["entities"]] == row["entities"]


def test_parts_have_tags_that_no_whole_word_has(feed_of):
    feed = feed_of("tagging", [{"text": "7pm 5kg", "label": [[0, 1, "HOUR"], [1, 3, "HALF"], [4, 5, "MASS"]]}] * 2)
    assert entities_in("7pm 5kg", feed) == [("7", "HOUR"), ("pm", "HALF"), ("5", "MASS")]


@pytest.mark.addon("distil")
def test_a_teacher_gives_a_row_of_logits_for_each_of_the_students_parts(feed_of):
    parts, whole = (
        feed_of("tagging", [sentence("森川/B-X さん は")], of_kind=decided) for decided in ({}, {"cuts": []})
    )
    for student, teacher, picks in ((parts, whole, 5), (whole, parts, 3)):
        (example,) = teacher.task.encode([student.task.teacher_input(next(iter(student.docs)))])
        assert len(example.picks) == len(student.file[0].picks) == picks


@pytest.mark.parametrize("name", ["bilou", "germeval", "int_tags"])
def test_tokenised_data_is_encoded_and_scored_as_by_the_template_alone(case, name):
    for alone, extended in zip(case(name, kind=WORD_TAGGER), case(name), strict=True):
        docs = list(extended.docs)
        assert docs == list(alone.docs) and extended.task.encode(docs) == alone.task.encode(docs)
        assert guess(extended) == guess(alone)


def opened_as(kind, task):
    record = record_of(task)
    return task_from("t", record | {"spec": record["spec"] | {"kind": kind}}, task.tokenizer)


def test_a_tagger_that_the_template_trained_alone_reads_raw_text(feed_of):
    feed = feed_of(WORD_TAGGER, [sentence("an ( Oslo/B-X - based ) firm .")])
    feed.task = opened_as("tagging", feed.task)
    assert entities_in("an (Oslo-based) firm.", feed) == [("Oslo", "X")]


def test_the_template_alone_refuses_a_tagger_that_learnt_from_spans(feed_of):
    with pytest.raises(InputError, match="trained to cut text"):
        opened_as(WORD_TAGGER, feed_of("tagging", [{"text": "oslo", "label": [[0, 4, "X"]]}]).task)


ENTITIES = {
    "raw_clitics": [[("PER", 0, 4), ("LOC", 14, 21)], [("PER", 0, 5), ("LOC", 16, 20)]],
    "raw_japanese": [[("PER", 0, 2), ("LOC", 5, 8)], [("LOC", 0, 3), ("PER", 4, 6)]],
    "spans_inside_words": [[("PER", 0, 3), ("LOC", 5, 8)]],
    "window_edge": [[("PER", 54, 64)]],
    "doccano_utf16": [[("PER", 5, 8), ("LOC", 28, 31)]],
}


@pytest.mark.download
@pytest.mark.addon("qa", "formats", "predict")
def test_a_pretrained_encoder_learns_each_case(lockstep, tmp_path):
    tasks = {}
    for name in (*ENTITIES, "unannotated_rows", "qa_long_answer", "qa_start_column"):
        keys = yaml.safe_load((CASES / name / "task.yaml").read_text())["tasks"][name]
        tasks[name] = keys | {split: str(CASES / name / keys[split]) for split in ("train", "val")}
    tasks["unannotated_rows"]["skip_labels"] = ["[]"]
    options = ["model=tiny", "mixing=uniform", "data.batch_size=8", "trainer.max_steps=480"]
    file = corpus.write_tasks(tmp_path / "t.yaml", tasks)
    run = lockstep.run("train", f"task={file}", *options, run_dir=tmp_path / "run")
    assert {name: scores["f1"] for name, scores in run.metrics["val"].items() if scores["f1"] < 0.9} == {}
    assert [run.metrics["val"][name]["exact_match"] for name in ("qa_long_answer", "qa_start_column")] == [1, 1]
    model = package.load(run.dir)
    for name, wanted in ENTITIES.items():
        results = model.predict(name, (CASES / name / "input.txt").read_text().splitlines())
        assert [[(e["label"], e["start"], e["end"]) for e in each["entities"]] for each in results] == wanted
