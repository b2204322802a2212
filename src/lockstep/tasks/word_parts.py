"""Parts of words, for data in which an entity may begin or end where raw text has no space.

The training data shows where: in scripts without spaces, before particles and endings, and after prefixes.
Training and prediction then cut every word at the same places, and each part gets a tag.
"""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise

import regex

from lockstep.readers.rows import Span, Words
from lockstep.readers.words import UNSPACED
from lockstep.tasks.survey import Survey

# Traits. Those of spans start with INSIDE, and count the spans' edges. The others count rows.
INSIDE = "a span's edge inside a word: "
UNSPACED_WORDS, HANGUL, DIGITS = "words of a script without spaces", "Hangul", "beside a digit"
PREFIX, ENDING, ELSEWHERE = "after the prefix ", "before the ending ", "elsewhere"

LONGEST_AFFIX = 8
RARE, RARE_AFFIX = 0.01, 0.002  # per row; what is rarer is more likely a slip, and not worth cutting whole words for
UNCOVERED = 0.05  # share of the edges inside Korean words that may lie at rare affixes

_SYLLABLE = r"[\uac00-\ud7a3]"
_CUTS = {
    UNSPACED_WORDS: rf"(?={UNSPACED})|(?<={UNSPACED}\p{{M}}*)",
    HANGUL: rf"(?={_SYLLABLE}|[\u1100-\u115f])|(?<={_SYLLABLE})",
    DIGITS: r"(?<=\p{N})(?=\p{L})|(?<=\p{L})(?=\p{N})",
}
_UNSPACED_WORD = regex.compile(rf"{UNSPACED}\p{{M}}*[^\s\p{{M}}]")
# These are no words in ordinary spelling, so a corpus that has them alone has cut them off their words.
_KOREAN_PARTICLES = {"는", "을", "를", "의", "에", "에서"}
_SEMITIC_PREFIXES = {*"ובלהמשכ", *"وبلفك", "ال"}


class Parts(Words):
    """Words that are not to be cut any further."""


def traits_of_words(words: Sequence[str]) -> Iterator[str]:
    """Where the words of a tokenised sentence were cut apart, though raw text has no space there."""
    text = " ".join(words)
    if text.isascii():
        return
    if _UNSPACED_WORD.search(text):
        yield UNSPACED_WORDS
    if _KOREAN_PARTICLES.intersection(words):
        yield HANGUL
    yield from (PREFIX + prefix for prefix in sorted(_SEMITIC_PREFIXES.intersection(words)))


def traits_of_spans(words: Words, spans: Sequence[Span]) -> Iterator[str]:
    """A trait for each edge of a span that lies inside one of the `words`."""
    starts = [start for start, _ in words.offsets]
    for start, end, _ in spans:
        for edge in (start, end):
            at = bisect_left(starts, edge) - 1
            if at >= 0 and edge < words.offsets[at][1]:
                yield INSIDE + _place(words[at], edge - starts[at], opens=edge == start)


def _place(word: str, cut: int, opens: bool) -> str:
    if regex.compile(_CUTS[DIGITS]).match(word, cut):
        return DIGITS
    place, affix = (PREFIX, word[:cut]) if opens else (ENDING, word[cut:])
    return place + affix.lower() if len(affix) <= LONGEST_AFFIX else ELSEWHERE


def _is_korean(place: str) -> bool:
    return bool(regex.search(r"\p{Hangul}", place))


def _common_places(traits: Mapping[str, int], rows: int) -> set[str]:
    common, korean = {}, {}
    for trait, count in traits.items():
        place = trait.removeprefix(INSIDE)
        if place in _CUTS and count > RARE * rows:
            common[place] = count
        if place.startswith((PREFIX, ENDING)) and count > max(1, RARE_AFFIX * rows):
            common[place] = count
        if _is_korean(place):
            korean[place] = count
    # Stems read better whole, so words fall into syllables only if a few particles do not explain the edges.
    uncovered = sum(count for place, count in korean.items() if place not in common)
    if uncovered > max(UNCOVERED * sum(korean.values()), RARE * rows):
        common = {place: count for place, count in common.items() if place not in korean} | {HANGUL: uncovered}
    return set(common) if sum(common.values()) > RARE * rows else set()


class Cutter:
    """Cuts words at the places that are common in the training data.

    Args:
        traits: The counts of that data's traits.
        rows: Its number of rows.

    Attributes:
        places: The traits that it cuts at.
        pattern: Matches between two parts of a word. It is empty if words stay whole.
    """

    def __init__(self, traits: Mapping[str, int], rows: int) -> None:
        self.places = _common_places(traits, rows)
        cuts = [cut for place, cut in _CUTS.items() if place in self.places]
        if prefixes := self._affixes(PREFIX):
            cuts.append(rf"(?<=^(?i:{prefixes}){{1,2}})(?=\w)")
        if endings := self._affixes(ENDING):
            cuts.append(rf"(?<=\w)(?=(?i:{endings})$)")
        self.pattern = rf"(?!\p{{M}})(?:{'|'.join(cuts)})" if cuts else ""
        self._between = regex.compile(self.pattern)

    def _affixes(self, side: str) -> str:
        affixes = (place.removeprefix(side) for place in self.places if place.startswith(side))
        return "|".join(sorted(map(regex.escape, affixes)))

    def misses(self, trait: str) -> bool:
        """Whether `trait` is of spans whose edge stays inside a part."""
        place = trait.removeprefix(INSIDE)
        is_cut = place in self.places or (HANGUL in self.places and _is_korean(place))
        return trait.startswith(INSIDE) and not is_cut

    def warnings(self, found: Survey) -> list[str]:
        """About the spans of a source that have such an edge."""
        missed = [trait for trait in found.traits if self.misses(trait)]
        if not missed or missed[0] not in found.first_seen:
            return []
        return [
            f"{found.first_seen[missed[0]]}: a span starts or ends inside a word, at a place that is too rare in "
            f"training to cut words at. It counts as missed. Such places: {sum(found.traits[t] for t in missed):,}."
        ]

    def split(self, word: str) -> list[str]:
        if not (self.pattern and word):
            return [word]
        return [part for part in self._between.split(word) if part]

    def parts(self, words: Words) -> Parts:
        if not self.pattern:
            return Parts(words.text, words.offsets)
        offsets: list[tuple[int, int]] = []
        for word, (start, _) in zip(words, words.offsets, strict=True):
            offsets += pairwise(accumulate(map(len, self.split(word)), initial=start))
        return Parts(words.text, offsets)
