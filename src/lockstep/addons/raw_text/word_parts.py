"""Parts of words, for data in which an entity may begin or end where raw text has no space.

The training data shows where: in scripts without spaces, before particles and endings, and after prefixes.
Training and prediction then cut every word at the same places, and each part gets a tag.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise

import regex

from lockstep.addons.raw_text.words import INSIDE_A_WORD, LETTER, UNSPACED
from lockstep.doc import Offsets, Span

# A *place* to cut at is one of these five, or an affix as a dictionary writes it: the prefix "al-", the ending "-s".
CHARACTERS, UNSPACED_WORDS, HANGUL, DIGITS, ELSEWHERE = "characters", "unspaced", "hangul", "digits", "elsewhere"
LONGEST_AFFIX = 8
RARE, RARE_AFFIX = 0.01, 0.002  # per row; what is rarer is not worth cutting whole words for
HABIT = 0.1  # of the spans whose last word ends in some letter, more must leave out an ending; and so for prefixes
AFFIX_LETTERS = 5  # a language's endings of one length end in about so few letters, while slips hit all alike
UNCOVERED = 0.05  # share of the edges inside Korean words that may lie at rare affixes

_SYLLABLE = r"[\uac00-\ud7a3]"
_CUTS = {
    CHARACTERS: r"(?<=.)(?=.)",
    UNSPACED_WORDS: rf"(?={UNSPACED})|(?<={UNSPACED}\p{{M}}*)",
    HANGUL: rf"(?={_SYLLABLE}|[\u1100-\u115f])|(?<={_SYLLABLE})",
    DIGITS: r"(?<=\p{N})(?=\p{L})|(?<=\p{L})(?=\p{N})",
}
_AT_A_DIGIT = regex.compile(_CUTS[DIGITS])
_LETTERS = rf"(?:{LETTER}|\p{{M}}){{0,{LONGEST_AFFIX + 1}}}"
_LETTERS_AFTER, _LETTERS_BEFORE = regex.compile(_LETTERS), regex.compile(_LETTERS, regex.REVERSE)
_TWO_CHARACTERS = regex.compile(r"\S\p{M}*[^\s\p{M}]")
_UNSPACED_WORD = regex.compile(rf"{UNSPACED}\p{{M}}*[^\s\p{{M}}]")
# These are no words in ordinary spelling, so a corpus that has them alone has cut them off their words.
_KOREAN_PARTICLES = {"는", "을", "를", "의", "에", "에서"}
_SEMITIC_PREFIXES = {*"ובלהמשכ", *"وبلفك", "ال"}


def places_between(words: Sequence[str]) -> Iterator[str]:
    """Where the words of a tokenised sentence were cut apart, though raw text has no space there."""
    text = " ".join(words)
    if text.isascii():
        return
    if not _TWO_CHARACTERS.search(text):
        yield CHARACTERS
    if _UNSPACED_WORD.search(text):
        yield UNSPACED_WORDS
    if _KOREAN_PARTICLES.intersection(words):
        yield HANGUL
    yield from (f"{prefix}-" for prefix in sorted(_SEMITIC_PREFIXES.intersection(words)))


def places_of_edges(text: str, span: Span) -> list[str]:
    """The place of each edge of `span` that lies inside a word."""
    edges = ((span.start, True), (span.end, False))
    return [_place(text, edge, opens) for edge, opens in edges if INSIDE_A_WORD.match(text, edge)]


def whole_edges(text: str, span: Span) -> Iterator[str]:
    """The `_outer_letter` of the places at which `span` might have cut a word, and keeps it whole."""
    for edge, opens in ((span.start, True), (span.end, False)):
        if not INSIDE_A_WORD.match(text, edge) and len(letters := _letters(text, edge, before=not opens).lower()) > 1:
            yield _outer_letter(f"{letters[0]}-" if opens else f"-{letters[-1]}")
    if _AT_A_DIGIT.search(text[span.start : span.end]):
        yield DIGITS


def _letters(text: str, edge: int, before: bool) -> str:
    """Those of the word on one side of `edge`, but at most one more than an affix may have."""
    match = _LETTERS_BEFORE.match(text, 0, edge) if before else _LETTERS_AFTER.match(text, edge)
    return match[0] if match else ""


def _place(text: str, edge: int, opens: bool) -> str:
    if _AT_A_DIGIT.match(text, edge):
        return DIGITS
    letters = _letters(text, edge, before=opens).lower()
    if len(letters) > LONGEST_AFFIX or regex.match(r"\p{M}", text[edge]):
        return ELSEWHERE
    return f"{letters}-" if opens else f"-{letters}"


def is_affix(place: str) -> bool:
    return place == HANGUL or "-" in place


def _is_korean(place: str) -> bool:
    return bool(regex.search(r"\p{Hangul}", place))


@lru_cache(4096)
def _outer_letter(place: str) -> str:
    """The last letter of the words that have this ending, or the first of those with this prefix.

    Hangul counts as one letter, and so do those of the Hebrew and Arabic prefixes, of which there are many.
    """
    if place.startswith("-"):
        return f"-{HANGUL if _is_korean(place) else place[-1]}"
    if place.endswith("-"):
        is_semitic = any(prefix[0] == place[0] for prefix in _SEMITIC_PREFIXES)
        return f"{HANGUL if _is_korean(place) else 'semitic' if is_semitic else place[0]}-"
    return place


def exceeds(count: int, share: float, among: int) -> bool:
    """Whether `count` is over this share of `among`, by three standard deviations."""
    return count > share * among + 3 * math.sqrt(share * among)


def _habits(counts: Mapping[str, int], whole: Mapping[str, int]) -> dict[str, int]:
    """The `counts` of those places that slips do not explain. `whole` counts the `whole_edges`."""
    cut, by_shape = Counter[str](), defaultdict[tuple[bool, int], Counter[str]](Counter)
    for place, count in counts.items():
        cut[_outer_letter(place)] += count
        if "-" in place:
            by_shape[place.startswith("-"), len(place)][_outer_letter(place)] += count
    edges, slip_rates = cut + Counter(whole), {}
    for (is_ending, length), letters in by_shape.items():
        on_this_side = set(filter(regex.compile(r"-\D+" if is_ending else r"\D+-").fullmatch, edges))
        others = on_this_side - dict(letters.most_common(AFFIX_LETTERS)).keys()
        slips, among = (sum(each[letter] for letter in others) for each in (letters, edges))
        slip_rates[is_ending, length] = slips / max(1, among)

    def is_habit(place: str) -> bool:
        letter, slip_rate = _outer_letter(place), slip_rates[place.startswith("-"), len(place)] if "-" in place else 0
        return exceeds(cut[letter], HABIT, edges[letter]) and exceeds(counts[place], 3 * slip_rate, edges[letter])

    return {place: count for place, count in counts.items() if place != ELSEWHERE and is_habit(place)}


def common_places(counts: Mapping[str, int], whole: Mapping[str, int], rows: int) -> list[str]:
    """The places to cut words at, given how often training data of this many `rows` has each, and its `whole_edges`."""
    if counts.get(CHARACTERS, 0) > rows / 2:
        return [CHARACTERS]
    scripts = [place for place in (HANGUL, UNSPACED_WORDS) if counts.get(place, 0) > RARE * rows]
    counts = {place: count for place, count in counts.items() if place not in (CHARACTERS, HANGUL, UNSPACED_WORDS)}
    habits = _habits(counts, whole)
    common = {place: count for place, count in habits.items() if count > max(1, RARE_AFFIX * rows)}
    # Stems read better whole, so words fall into syllables only if a few particles do not explain the edges.
    korean = {place: count for place, count in habits.items() if _is_korean(place)}
    uncovered = sum(count for place, count in korean.items() if place not in common)
    if uncovered > max(UNCOVERED * sum(korean.values()), RARE * rows):
        common = {place: count for place, count in common.items() if place not in korean}
        common[HANGUL] = sum(korean.values())
    is_systematic = sum(common.values()) > max(RARE * rows, sum(counts.values()) / 2)
    return sorted({*scripts, *(common if is_systematic else ())})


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
        """An affix is also cut off if it consists of others, or of Korean syllables."""
        if not (self.pattern and "-" in place):
            return place in self.places
        word, edge = (f"x{place[1:]}", 1) if place.startswith("-") else (f"{place[:-1]}x", len(place) - 1)
        return bool(self._between.match(word, edge))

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
