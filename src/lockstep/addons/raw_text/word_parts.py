"""Parts of words, for data in which an entity may begin or end where raw text has no space.

The training data shows where: in scripts without spaces, before particles and endings, and after prefixes.
Training and prediction then cut every word at the same places, and each part gets a tag.
"""

from bisect import bisect_left
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise

import regex

from lockstep.addons.raw_text.words import UNSPACED
from lockstep.doc import Offsets, Span

# A *place* to cut at is one of these four, or an affix as a dictionary writes it: the prefix "al-", the ending "-s".
UNSPACED_WORDS, HANGUL, DIGITS, ELSEWHERE = "unspaced", "hangul", "digits", "elsewhere"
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


def places_between(words: Sequence[str]) -> Iterator[str]:
    """Where the words of a tokenised sentence were cut apart, though raw text has no space there."""
    text = " ".join(words)
    if text.isascii():
        return
    if _UNSPACED_WORD.search(text):
        yield UNSPACED_WORDS
    if _KOREAN_PARTICLES.intersection(words):
        yield HANGUL
    yield from (f"{prefix}-" for prefix in sorted(_SEMITIC_PREFIXES.intersection(words)))


def places_of_edges(text: str, words: Sequence[Offsets], spans: Sequence[Span]) -> Iterator[str]:
    """The place of each edge of a span that lies inside one of the `words`."""
    starts = [start for start, _ in words]
    for span in spans:
        for edge in (span.start, span.end):
            at = bisect_left(starts, edge) - 1
            if at >= 0 and edge < words[at][1]:
                yield _place(text[slice(*words[at])], edge - starts[at], opens=edge == span.start)


def _place(word: str, cut: int, opens: bool) -> str:
    if regex.compile(_CUTS[DIGITS]).match(word, cut):
        return DIGITS
    affix = f"{word[:cut]}-" if opens else f"-{word[cut:]}"
    return affix.lower() if len(affix) <= LONGEST_AFFIX + 1 else ELSEWHERE


def _is_korean(place: str) -> bool:
    return bool(regex.search(r"\p{Hangul}", place))


def common_places(counts: Mapping[str, int], rows: int) -> list[str]:
    """The places to cut words at, given how often training data of this many `rows` has each."""
    common, korean = {}, {}
    for place, count in counts.items():
        if count > (RARE * rows if place in _CUTS else max(1, RARE_AFFIX * rows)) and place != ELSEWHERE:
            common[place] = count
        if _is_korean(place):
            korean[place] = count
    # Stems read better whole, so words fall into syllables only if a few particles do not explain the edges.
    uncovered = sum(count for place, count in korean.items() if place not in common)
    if uncovered > max(UNCOVERED * sum(korean.values()), RARE * rows):
        common = {place: count for place, count in common.items() if place not in korean} | {HANGUL: uncovered}
    return sorted(common) if sum(common.values()) > RARE * rows else []


class Cutter:
    """Cuts words at some `places`.

    Attributes:
        pattern: Matches between two parts of a word. It is empty if words stay whole.
    """

    def __init__(self, places: Collection[str]) -> None:
        self.places = places
        cuts = [cut for place, cut in _CUTS.items() if place in places]
        if prefixes := "|".join(sorted(regex.escape(place[:-1]) for place in places if place.endswith("-"))):
            cuts.append(rf"(?<=^(?i:{prefixes}){{1,2}})(?=\w)")
        if endings := "|".join(sorted(regex.escape(place[1:]) for place in places if place.startswith("-"))):
            cuts.append(rf"(?<=\w)(?=(?i:{endings})$)")
        self.pattern = rf"(?!\p{{M}})(?:{'|'.join(cuts)})" if cuts else ""
        self._between = regex.compile(self.pattern)

    def cuts_at(self, place: str) -> bool:
        return place in self.places or (HANGUL in self.places and _is_korean(place))

    def split(self, word: str) -> list[str]:
        if not (self.pattern and word):
            return [word]
        return [part for part in self._between.split(word) if part]

    def parts(self, text: str, words: list[Offsets]) -> list[Offsets]:
        """Where the parts of these `words` of `text` are."""
        if not self.pattern:
            return words
        parts: list[Offsets] = []
        for start, end in words:
            parts += pairwise(accumulate(map(len, self.split(text[start:end])), initial=start))
        return parts
