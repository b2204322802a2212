"""Where raw text is cut into words, and which marks an entity loses."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lockstep.addons.raw_text.punctuation import split_off_punctuation, without_outer_marks
from lockstep.addons.raw_text.words import split_words
from lockstep.doc import Doc


@given(st.text("aé1\u0301 .'\n北のก😀"))
def test_words_cover_the_text(text):
    assert "".join(text[start:end] for start, end in split_words(text)) == "".join(text.split())


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("(Chicago).", "( Chicago ) ."),
        ("AT&T's U.S. arm, O'Brien said...", "AT&T 's U.S. arm , O'Brien said ..."),
        ("@ada #ml 3,000.5 Paris/Oslo,Lima", "@ada #ml 3,000.5 Paris / Oslo , Lima"),
        ("«https://a.org/b?c=1». 去北京", "« https://a.org/b?c=1 » . 去 北 京"),
    ],
)
def test_raw_text_is_cut_as_corpora_are(text, words):
    assert Doc((text,)).text_at(split_off_punctuation(text)) == words.split()


@given(st.text() | st.text("ab'.s,(@ \n\u0301"))
def test_cutting_loses_only_white_space(text):
    words = Doc((text,)).text_at(split_off_punctuation(text))
    assert "".join("".join(words).split()) == "".join(text.split()) and all(word.strip() for word in words)


@pytest.mark.parametrize(
    ("text", "entity"),
    [
        ("(Chicago).", "Chicago"),
        ('"Police (band)",', "Police (band)"),
        ("Yahoo !", "Yahoo !"),
        ("(500) Days", "(500) Days"),
    ],
)
def test_marks_that_a_model_tags_too_are_trimmed(text, entity):
    words = split_off_punctuation(text)
    first, last = without_outer_marks(text, words, 0, len(words) - 1)
    assert text[words[first][0] : words[last][1]] == entity
