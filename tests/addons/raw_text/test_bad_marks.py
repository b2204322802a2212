"""A few bad marks are mended and counted, many stop the run, and `offsets` says what the numbers count."""

import json
import random
import re

import pytest
import torch

from lockstep.data.cache import Cache
from lockstep.data.checks import check_data, inspect_data
from lockstep.data.prepare import Preparer
from lockstep.doc import Doc
from lockstep.errors import InputError
from lockstep.storage.saved_model import record_of, task_from
from lockstep.tasks.base import examples_of
from lockstep.tasks.batch import Batch
from tests.support import corpus
from tests.support.feeds import CASES, findings, sentence

KINDS = ["tagging", pytest.param("spans", marks=pytest.mark.addon("spans"))]


def rows_of(case, file="train.jsonl"):
    text = (CASES / case / file).read_text()
    return json.loads(text) if file.endswith(".json") else list(map(json.loads, text.splitlines()))


def whole(row):
    text = row["text"]
    return {"text": text, "label": [[start, text.index(" ", end), name] for start, end, name in row["label"]]}


SLOPPY = rows_of("sloppy_spans")
CLEAN = list(map(whole, SLOPPY))


def shifted(rows, start=0, end=0, share=1.0):
    rng = random.Random(0)
    return [
        row | {"label": [[a + start, b + end, x] if rng.random() < share else [a, b, x] for a, b, x in row["label"]]}
        for row in rows
    ]


def true_spans(feed):
    task = feed.task
    return [[(s.start, s.end, s.label) for s in sorted(task.true_doc(doc).spans)] for doc in feed.docs]


def names(feed):
    return [doc.text[span.start : span.end] for doc in feed.docs for span in doc.spans]


def learnt(feed):
    examples = (feed.file[row] for row in range(len(feed)))
    return feed.task.labels, [(each.ids, each.picks, each.target, each.weight) for each in examples]


def warnings(caplog):
    return [record.message for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_few_slips_are_learnt_and_scored_as_the_clean_file_and_counted_once(feed_of, caplog, kind):
    clean = feed_of(kind, CLEAN, val=0.2)
    assert not warnings(caplog)
    sloppy = feed_of(kind, SLOPPY, val=0.2)
    assert learnt(sloppy) == learnt(clean) and true_spans(sloppy) == true_spans(clean) and not findings(sloppy)
    (warning,) = warnings(caplog)
    assert re.fullmatch(r"t has 4 of 360 spans with an edge inside a word, widened .*line 1, 'Emeka Row'\)\.", warning)


@pytest.mark.parametrize(("start", "end"), [(0, -1), (0, -2), (1, 0), (2, 0), (1, -1)])
def test_slips_never_make_words_fall_into_parts_and_many_stop_the_run(feed_of, start, end):
    for share in (0.03, 0.15, 0.3, 0.6, 1.0):
        feed = feed_of("tagging", shifted(CLEAN, start, end, share))
        assert not feed.task.cutter.pattern, share
        assert ("offsets" in findings(feed)) == (share > 0.05), share


def test_a_saved_model_keeps_the_endings_that_it_learnt(feed_of):
    task = feed_of("tagging", SLOPPY).task
    record = record_of(task)
    record["decided"]["of_kind"]["cuts"] = ["-e", "-n"]
    saved, doc = task_from("t", record, task.tokenizer), Doc(("Tall Pine",))
    assert [doc.text_at(each.words_of(doc)) for each in (task, saved)] == [["Tall", "Pine"], ["Tall", "Pin", "e"]]


AFFIXED = {
    "Korean": ("{} 간다", ["가람포", "솔내", "누리산", "민소하"], [], ["가", "는", "의", "를", "에"]),
    "Hebrew": ("הוא {} היום", ["ירושלים", "חיפה", "ברלין", "אילת", "לונדון", "צפת", "עכו"], "בלמושכה", []),
    "Finnish": ("on {} nyt", ["Oulu", "Kemi", "Rauma", "Espoo", "Salo"], [], ["ssa", "sta", "n", "lle", "lta"]),
    "Hungarian": ("ma {} van", ["Győr", "Eger", "Pécs", "Vác"], [], ["ben", "re", "ről", "nek", "hez", "t", "ig", "i"]),
    "German": ("dort {} Rat", ["Berlin", "Paris", "Ulm", "Essen", "Jena", "Kiel", "Trier", "Halle"], [], ["s"]),
}


@pytest.mark.parametrize("affixed", [0.3, 1.0])
@pytest.mark.parametrize("language", AFFIXED)
def test_affixes_that_the_data_leaves_out_are_cut_off_in_spite_of_a_slip(feed_of, language, affixed):
    template, stems, prefixes, endings = AFFIXED[language]
    rng, rows = random.Random(0), []
    for _ in range(200):
        stem, has_affix = rng.choice(stems), rng.random() < affixed
        prefix, ending = (rng.choice(each) if each and has_affix else "" for each in (prefixes, endings))
        start = template.index("{") + len(prefix)
        rows.append({"text": template.format(prefix + stem + ending), "label": [[start, start + len(stem), "X"]]})
    feed = feed_of("tagging", [*rows, *shifted(rows[:1], end=-1)])
    for doc in list(feed.docs)[:-1]:
        (span,), words = doc.spans, feed.task.words_of(doc)
        assert feed.task.true_doc(doc).spans == [span] and {span.start, span.end} <= {e for each in words for e in each}
    # If every name is followed by one more letter, the file may as well have inclusive ends.
    assert bool(findings(feed)) == (language == "German" and affixed == 1)


@pytest.mark.addon("spans")
def test_a_span_that_covers_only_a_space_is_dropped_and_counted(case, caplog):
    assert sum(len(names(feed)) for feed in case("stray_space_span")) == 180
    (warning,) = warnings(caplog)
    assert warning.startswith("t has 1 of 181 spans with no word at the offsets, dropped")


@pytest.mark.parametrize(
    "span",
    [
        [4, 999, "PER"],
        [7, 3, "PER"],
        [-1, -1, "PER"],
        {"start": 0, "end": 4, "labels": []},
        {"start": 0, "end": 4, "label": "PER", "text": "Nobody"},
    ],
)
def test_a_span_that_cannot_be_read_is_dropped_unless_there_are_many(feed_of, caplog, span):
    spoilt = [row | {"label": [*row["label"], span]} for row in CLEAN]
    feed = feed_of("tagging", spoilt[:2] + CLEAN[2:])
    assert learnt(feed) == learnt(feed_of("tagging", CLEAN)) and not findings(feed)
    assert re.search(r"t has 2 of 362 spans .*, dropped \(the first: .*a.jsonl, line 1", caplog.text)
    assert "too many bad marks for slips: 120 of 480 spans" in findings(feed_of("tagging", spoilt))


def test_sets_that_count_in_two_ways_are_told_that_offsets_is_for_both(prepare):
    with pytest.raises(InputError, match=r"^tasks.t.val: .* their files must count alike"):
        prepare(CASES, kind="tagging", train="sloppy_spans/val.jsonl", val="inclusive_ends/train.jsonl")


@pytest.mark.parametrize("kind", KINDS)
def test_inclusive_ends_stop_training_and_are_a_fault_until_offsets_says_so(prepare, case, kind):
    splits = prepare(CASES / "inclusive_ends", kind=kind, train="train.jsonl")
    advice = "`offsets: characters_inclusive` fits, which reads 'Rafi Stone' in place of 'Rafi Ston'"
    with pytest.raises(InputError, match=advice):
        check_data(splits)
    verdict = next(inspect_data(splits))
    assert verdict.level == "FAULT" and advice in verdict.finding
    train, _ = case("inclusive_ends", kind=kind, offsets="characters_inclusive")
    assert all(
        f" {name} " in f" {doc.text}" for doc in train.docs for name in doc.text_at((s.start, s.end) for s in doc.spans)
    )
    assert not findings(train)


def test_a_scored_set_with_many_bad_marks_is_refused_unless_that_is_accepted(feed_of, tmp_path, caplog):
    corpus.write_rows(tmp_path / "val.jsonl", shifted(CLEAN[:20], end=-1))
    with pytest.raises(InputError, match=r"^tasks.t.val: .*val.jsonl .*characters_inclusive.*accept_doubts"):
        feed_of("tagging", CLEAN, val="val.jsonl")
    feed_of("tagging", CLEAN, val="val.jsonl", accept_doubts=True)
    assert "60 of 60 spans with an edge inside a word, widened" in caplog.text


def test_a_holdout_is_not_scored_with_other_offsets_than_fit_its_file(feed_of, tmp_path):
    task = feed_of("tagging", shifted(CLEAN, end=-1), val=0.2, offsets="characters_inclusive").task
    task.spec = task.spec.model_copy(update={"offsets": "characters"})
    with pytest.raises(InputError, match=r"^tasks.t.val: .*`offsets: characters_inclusive` fits"):
        Preparer(tmp_path, Cache(tmp_path / "cache")).splits({"t": task}, ("val",))


def counted_as(offsets):
    """The clean rows after two emoji, with their offsets as this value of the key counts them."""
    rows = []
    for row in CLEAN[:30]:
        text, spans = "😀 😀 " + row["text"], [(start + 4, end + 4, name) for start, end, name in row["label"]]
        if offsets.startswith("words"):
            spans = [(len(text[:start].split()), len(text[:end].split()), name) for start, end, name in spans]
        shift = 2 * offsets.startswith("utf16")
        rows.append({"text": text, "label": [[a + shift, b + shift - ("_" in offsets), x] for a, b, x in spans]})
    return rows


VALUES = [unit + ending for unit in ("characters", "utf16", "words") for ending in ("", "_inclusive")]


@pytest.mark.parametrize("offsets", VALUES)
def test_each_value_of_offsets_is_read_and_is_named_if_another_is_set(feed_of, offsets):
    rows, wanted = counted_as(offsets), names(feed_of("tagging", CLEAN[:30]))
    for given in (None, *VALUES):
        feed = feed_of("tagging", rows, offsets=given)
        if given == offsets or (given is None and offsets in ("characters", "utf16")):
            assert names(feed) == wanted and not findings(feed)
        else:
            assert f"`offsets: {offsets}` fits" in findings(feed), given


@pytest.mark.parametrize("kind", KINDS)
def test_gliners_layout(case, kind):
    with pytest.raises(
        InputError, match=r"line 1: the text is a list of words.* set `offsets: words_inclusive`, which"
    ):
        case("gliner_word_spans", kind=kind)
    rows = rows_of("gliner_word_spans", "train.json")
    wanted = [" ".join(row["tokenized_text"][a : b + 1]) for row in rows for a, b, _ in row["ner"]]
    feeds = case("gliner_word_spans", kind=kind, offsets="words_inclusive")
    assert sorted(name for feed in feeds for name in names(feed)) == sorted(wanted) and not findings(feeds[0])


def test_a_list_of_words_is_predicted_as_it_was_learnt_and_in_characters(feed_of):
    words = ["the", "U.S.", "won"]
    feed = feed_of(
        "tagging", [{"tokens": words, "label": [[1, 2, "X"]]}, {"tokens": ["no"], "label": []}], offsets="words"
    )
    task = feed.task
    assert len(feed) == 2
    batch = Batch(examples_of(task, [Doc.from_words(words)]))
    logits = torch.zeros(len(batch.picks), task.outputs, dtype=torch.float64)
    for reading, tags in enumerate([["O", "B-X", "O"], ["O", "B-X", "I-X", "I-X", "I-X", "O"]]):
        logits[batch.target == reading] = 20 * torch.eye(task.outputs).double()[[task.labels.ids[t] for t in tags]]
    result = task.result(*task.decode(logits, batch))
    assert result["prediction"] == ["O", "B-X", "O"]
    assert [(each["start"], each["end"], each["text"]) for each in result["entities"]] == [(4, 8, "U.S.")]


def test_offsets_is_refused_where_it_can_do_nothing(feed_of):
    with pytest.raises(InputError, match=r"tasks.t.offsets: the kind classification has no spans"):
        feed_of("classification", [{"text": "a", "label": "x"}], offsets="words")
    with pytest.raises(InputError, match=r"tasks.t.offsets: it is for spans, and the training data has tags"):
        feed_of("tagging", [sentence("in oslo/B-X")], offsets="words")


@pytest.mark.addon("relations")
def test_sperts_layout_with_joined_tasks_and_a_slip(lockstep, tmp_path):
    rows = rows_of("spert_links", "train.json")

    def feeds(rows, text="tokens", **keys):
        file = corpus.write_rows(tmp_path / "a.jsonl", rows)
        tasks = {"ents": {"kind": "spans", "train": str(file), "text": text, **keys}}
        tasks["links"] = {"kind": "relations", "joins": "ents"}
        tasks["topic"] = {"kind": "classification", "joins": "ents", "text": "text", "label": "topic"}
        tasks["case"] = {"kind": "tagging", "joins": "ents", "text": "tokens", "label": "case"}
        return lockstep.job(f"task={corpus.write_tasks(tmp_path / 't.yaml', tasks)}").splits["train"]

    def links_of(feed):
        docs = map(feed.task.true_doc, feed.docs)
        return [[doc.text[e.start : e.end] for e in (link.head, link.tail)] for doc in docs for link in doc.links]

    rows = [row | {"text": " ".join(row["tokens"]), "topic": "ab"[at % 2]} for at, row in enumerate(rows)]
    rows = [row | {"case": ["upper" if word.istitle() else "lower" for word in row["tokens"]]} for row in rows]
    with pytest.raises(InputError, match="set `offsets: words`, which reads 'Rafi Stone'"):
        feeds(rows)
    ends = [
        (row, [row["entities"][link[end]] for end in ("head", "tail")]) for row in rows for link in row["relations"]
    ]
    wanted = [[" ".join(row["tokens"][end["start"] : end["end"]]) for end in pair] for row, pair in ends]
    by_words = feeds(rows, offsets="words")
    assert len(names(by_words["ents"])) == 180 and links_of(by_words["links"]) == wanted and len(wanted) > 20

    for row, doc in zip(rows, by_words["ents"].docs, strict=True):
        row["entities"] = [[span.start, span.end, span.label] for span in doc.spans]
    ends[0][0]["entities"][0][1] -= 1
    assert links_of(feeds(rows, text="text")["links"]) == wanted
