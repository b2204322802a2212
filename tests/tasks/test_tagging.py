"""The tagging of words: its layouts, schemes and windows, and its scores against seqeval."""

import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from seqeval import metrics as seqeval
from seqeval import scheme as schemes
from seqeval.metrics.sequence_labeling import get_entities

from lockstep.doc import Doc
from lockstep.errors import InputError
from lockstep.tasks.batch import Batch
from lockstep.tasks.tag_schemes import allowed_moves, best_path, entities
from lockstep.tasks.tagging import Tagging, overlapping
from tests.support.feeds import assert_has_the_sentences_of_bilou, conll, findings, guess, sentence, truths
from tests.support.word_tagger import WORD_TAGGER


@pytest.mark.parametrize("name", ["word_rows", "index_first", "germeval"])
def test_the_same_sentences_however_they_are_written(case, name):
    assert_has_the_sentences_of_bilou(case(name))


def test_a_tag_with_a_space(case):
    assert case("label_with_space")[0].task.labels == ["B-Full name", "B-LOC", "I-Full name", "I-LOC", "O"]


SCHEMES = {  # what becomes of BILOU's letters, and seqeval's name for the result
    "BILOU": ("BILU", schemes.BILOU),
    "BIOES": ("BIES", schemes.IOBES),
    "IOB2": ("BIIB", schemes.IOB2),
    "IOE2": ("IIEE", schemes.IOE2),
    "BMES": ("BMES", schemes.IOBES),
    "BMEWO": ("BMEW", schemes.IOBES),
    "IO": ("IIII", None),
}


@pytest.mark.parametrize("spelling", ["{0}-{1}", "{0}_{1}", "{1}-{0}", "{2}-{1}"])
@pytest.mark.parametrize("name", SCHEMES)
def test_entity_f1_is_seqevals_in_every_scheme_and_spelling(feed_of, name, spelling):
    letters, scheme = SCHEMES[name]
    roles = dict(zip("BILU", letters, strict=True))
    ours = {f"{r}-{k}": spelling.format(roles[r], k, roles[r].lower()) for r in roles for k in ("PER", "LOC")}
    theirs = {ours[tag]: roles[tag[0]].replace("M", "I").replace("W", "S") + tag[1:] for tag in ours}
    sentences = [*conll("bilou", "train.conll"), (["a", "b", "c"], ["B-PER", "I-PER", "L-PER"])]
    feed = feed_of("tagging", [{"tokens": words, "tags": [ours.get(t, t) for t in tags]} for words, tags in sentences])
    decoded, f1 = guess(feed)
    sides = truths(feed), [each["prediction"] for each in decoded]
    true, predicted = ([[theirs.get(tag, tag) for tag in tags] for tags in side] for side in sides)
    assert feed.task.metric == "f1" and 0.3 < f1 < 1
    assert f1 == pytest.approx(
        seqeval.f1_score(true, predicted, **{"mode": "strict", "scheme": scheme} if scheme else {})
    )


def test_tags_with_no_prefix_are_scored_by_runs_and_parts_of_speech_by_words(case, feed_of):
    _, val = case("no_prefix")
    decoded, f1 = guess(val)
    sides = truths(val), [each["prediction"] for each in decoded]
    assert val.task.metric == "f1"
    assert f1 == pytest.approx(
        seqeval.f1_score(*([[re.sub("^(..)", r"I-\1", t) for t in s] for s in x] for x in sides))
    )
    assert feed_of("tagging", [{"tokens": "a b c d", "tags": "N N O S"}]).task.metric == "accuracy"


def test_tags_that_are_numbers_ask_for_their_names(case):
    assert "give their names in order, as in tasks.t.labels" in findings(case("int_tags")[0])
    train, _ = case("int_tags", labels=["O", "B-PER", "I-PER", "B-LOC", "I-LOC"])
    assert (train.task.metric, findings(train), truths(train)) == ("f1", "", truths(case("word_rows")[0]))


sentences = st.lists(st.sampled_from(["O", "B-x", "I-x", "E-x", "S-x", "B-y-z", "I-y-z"]), min_size=1, max_size=9)


@given(sentences)
def test_entities_are_seqevals(sentence):
    assert entities(sentence) == set(get_entities(sentence))


def test_no_entity_starts_in_the_middle_unless_training_did_so(feed_of):
    chances = np.log([[0.4, 0.1, 0.5], [0.05, 0.9, 0.05]])
    assert best_path(chances, None) == [2, 1]
    assert best_path(chances, allowed_moves(["B-x", "I-x", "O"])) == [0, 1]
    assert feed_of("tagging", [sentence("a oslo/B-LOC")]).task.moves is not None
    assert feed_of("tagging", [sentence("a oslo/I-LOC")]).task.moves is None


def test_a_result_has_each_entity_with_the_mean_of_its_words_scores(feed_of):
    feed = feed_of("tagging", [sentence("see new/B-X oslo/I-X")])
    chances = torch.tensor([[0.1, 0.1, 0.8], [0.9, 0.05, 0.05], [0.2, 0.7, 0.1]], dtype=torch.float64)
    result = feed.task.result(*feed.task.decode(chances.log(), Batch([feed.file[0]])))
    assert (result["prediction"], result["score"]) == (["O", "B-X", "I-X"], pytest.approx([0.8, 0.9, 0.7]))
    assert result["entities"] == [
        {"start": 4, "end": 12, "text": "new oslo", "label": "X", "score": pytest.approx(0.8)}
    ]


class AllFirstTag(Tagging):
    def best_path(self, log_probs):
        return [0] * len(log_probs), [0.5] * len(log_probs)


def test_a_subclass_chooses_the_path_in_one_place(feed_of):
    result, _ = guess(feed_of(f"{__name__}.AllFirstTag", [sentence("see oslo/B-X")]))
    assert (result[0]["prediction"], [each["score"] for each in result[0]["entities"]]) == (["B-X"] * 2, [0.5] * 2)


@given(st.lists(st.integers(1, 8), max_size=60), st.integers(8, 20), st.integers(0, 10))
def test_each_word_is_tagged_once_in_a_window_that_fits(sizes, room, overlap):
    windows = list(overlapping(sizes, room, min(overlap, room // 2)))
    assert [word for _, tagged in windows for word in tagged] == list(range(len(sizes)))
    assert all(set(tagged) <= set(held) and sum(sizes[at] for at in held) <= room for held, tagged in windows)


@given(st.integers(1, 80), st.integers(2, 20))
def test_a_word_is_tagged_where_it_has_the_most_context(words, room):
    windows = list(overlapping([1] * words, room, room // 2))
    for own, tagged in windows:
        for word in tagged:
            context = {held: min(word - held[0], held[-1] - word) for held, _ in windows if word in held}
            assert context[own] == max(context.values())


def test_windows_overlap_unless_that_is_turned_off(feed_of):
    records = [sentence("cat " * 17 + "oslo/B-X")]
    for keys, lengths in (({}, [16, 13]), ({"options": {"overlap": 0}}, [16, 6])):
        example = feed_of("tagging", records, length=16, **keys).file[0]
        assert (example.lengths, len(example.picks), example.weight) == (lengths, 18, 18)
    with pytest.raises(InputError, match=r"options\.overlap is -1; it should be greater than or equal to 0"):
        feed_of("tagging", records, options={"overlap": -1})


def test_alone_it_refuses_raw_text(feed_of):
    task = feed_of(WORD_TAGGER, [sentence("see oslo/B-X")]).task
    with pytest.raises(InputError, match="t tags lists of words"):
        task.encode([Doc(("see oslo.",))])


@pytest.mark.parametrize("spans", [[[0, 4, "X"]], "[(0, 4, 'X')]", {"entities": []}, '{"entities":[[0,4,"X"]]}'])
def test_alone_it_refuses_character_spans(feed_of, spans):
    with pytest.raises(InputError, match=r"line 1: .*expected a tag for each word"):
        feed_of(WORD_TAGGER, [{"text": "oslo", "entities": spans}])


def test_alone_it_refuses_a_task_that_was_trained_on_parts_of_words(feed_of):
    with pytest.raises(InputError, match="trained to cut text"):
        feed_of(WORD_TAGGER, [sentence("see oslo/B-X")], of_kind={"cuts": ["digits"]})
