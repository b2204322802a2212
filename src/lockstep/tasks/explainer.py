"""How a task's examples and mistakes are shown to a person: before training, and in the report."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from lockstep.readers.rows import Row, Words
from lockstep.tasks.batch import Example

if TYPE_CHECKING:
    from lockstep.tasks.base import Task

MAX_LABELS = 30  # of one side of a mistake
CONTEXT, MAX_WORDS = 12, 100  # words around each wrong tag, and in all

Item = tuple[str, Any]  # something to be found in an example: its label, and its place if it has one
WordSpan = tuple[str, int, int]  # a label, its first word and its last word


class Piece(NamedTuple):
    """A stretch of one side of a mistake: a plain text or value, a label, or a text with its label."""

    text: Any = ""
    label: str | None = None
    wrong: bool = False  # the other side lacks it
    # For spans that overlap: the lines under a plain text, from the top. One whose label is None leaves a gap.
    bars: tuple["Piece", ...] = ()
    ends: tuple["Piece", ...] = ()  # for a link: its head and its tail, between which an arrow with the label is drawn


class Quote(NamedTuple):
    """A mistake as the report shows it. The report shortens and escapes all of it."""

    text: str
    true: list[Piece]
    predicted: list[Piece]


class Explainer:
    """Suits answers that are a label, a list of labels, or a plain value.

    `truth` is always from `Task.truth`, and `prediction` from `Task.decode`. `logits` are those of one example.
    """

    unit = "label"  # what the report's table has a row for

    def __init__(self, task: "Task") -> None:
        self.task = task

    def label_lines(self, label: Any, example: Example, tokens: list[str]) -> dict[str, str]:
        """What is printed of the first training row's label, by heading."""
        return {"label": repr(label)}

    def confusions(self, truth: Any, prediction: Any) -> list[tuple[str, str]]:
        """The pairs of a true and a predicted label that an example adds to the confusion matrix."""
        return [(truth, prediction)] if isinstance(truth, str) else []

    def items(self, truth: Any, prediction: Any, example: Example, logits: Tensor) -> tuple[set[Item], set[Item]]:
        """What was to be found in an example, and what was found. They give each label's precision and recall."""
        return _labels_in(truth), _labels_in(prediction)

    def thresholds(self) -> dict[str, float]:
        """The probability above which each label is predicted, if there is such a thing."""
        return {}

    def confidence(self, truth: Any, decoded: dict[str, Any], logits: Tensor) -> float | None:
        """The model's probability for its wrong answer, or the highest of several."""
        score = decoded.get("score")
        return score if isinstance(score, float) else None

    def suspicion(self, example: Example, logits: Tensor) -> float | None:
        """The model's probability that a row's label is wrong. It ranks `suspects.csv`, and None leaves a row out."""
        probabilities = self.task.probabilities(logits)
        if probabilities is None or len(example.target) != 1:
            return None
        return 1 - float(probabilities[0, int(example.target[0])])

    def text_of(self, row: Row) -> str:
        """A row's text, for a list of rows."""
        values = (value.text if isinstance(value, Words) else value for value in row.values)
        texts = list(values)[: len(self.task.spec.text_columns)]
        return " ‖ ".join(" ".join(text) if isinstance(text, list) else str(text) for text in texts)

    def in_words(self, row: Row, truth: Any, prediction: Any) -> tuple[str, str]:
        """A wrong row's two answers as plain texts. In a sentence, they are what only one side has marked."""
        quote = self.quote(row, truth, prediction)
        return _in_words(quote.true), _in_words(quote.predicted)

    def quote(self, row: Row, truth: Any, prediction: Any) -> Quote:
        """A wrong row's text, and both answers."""
        text = " ‖ ".join(" ".join(value) if isinstance(value, list) else str(value) for value in row.values[:-1])
        if self.task.labels:
            return Quote(text, _label_pieces(truth, prediction), _label_pieces(prediction, truth))
        return Quote(text, [Piece(truth)], [Piece(prediction)])


class TagExplainer(Explainer):
    """Suits answers that are a tag for each word."""

    def label_lines(self, label: Any, example: Example, tokens: list[str]) -> dict[str, str]:
        if not isinstance(label, list) or len(label) != len(example.picks):
            return super().label_lines(label, example, tokens)
        return {"tags": " ".join(f"{tokens[pick]}/{tag}" for pick, tag in zip(example.picks, label, strict=True))}

    def confusions(self, truth: Any, prediction: Any) -> list[tuple[str, str]]:
        return list(zip(truth, prediction, strict=True))

    def items(self, truth: Any, prediction: Any, example: Example, logits: Tensor) -> tuple[set[Item], set[Item]]:
        return {(str(tag), at) for at, tag in enumerate(truth)}, {(str(tag), at) for at, tag in enumerate(prediction)}

    def suspicion(self, example: Example, logits: Tensor) -> float | None:
        """That of the word whose tag the model disagrees with most."""
        if len(example.target) != len(logits):
            return None
        pairs = zip(logits.softmax(-1), map(int, example.target), strict=True)
        return max((1 - float(word[tag]) for word, tag in pairs if tag >= 0), default=None)

    def confidence(self, truth: Any, decoded: dict[str, Any], logits: Tensor) -> float | None:
        if not isinstance(decoded.get("score"), list):
            return super().confidence(truth, decoded, logits)
        words = zip(decoded["score"], truth, decoded["prediction"], strict=False)
        return max((score for score, true, predicted in words if true != predicted), default=None)

    def quote(self, row: Row, truth: Any, prediction: Any) -> Quote:
        if not isinstance(row.values[0], list):
            return super().quote(row, truth, prediction)
        return highlighted(row.values[0], truth, prediction)


def _in_words(pieces: list[Piece]) -> str:
    marked = [piece for piece in pieces if piece.label is not None and (piece.wrong or not piece.text)]
    return ", ".join(f"{piece.text} [{piece.label}]" if piece.text else str(piece.label) for piece in marked)


def _labels_in(answer: Any) -> set[Item]:
    labels = answer if isinstance(answer, list) else [answer]
    return {(label, None) for label in labels if isinstance(label, str)}


def _label_pieces(side: Any, other: Any) -> list[Piece]:
    if not isinstance(side, list):
        return [Piece(label=str(side), wrong=True)]
    pieces = [Piece(label=str(label), wrong=label not in other) for label in side]
    pieces.sort(key=lambda piece: not piece.wrong)
    return pieces if len(pieces) <= MAX_LABELS else [*pieces[:MAX_LABELS], Piece("…")]


def highlighted(
    words: list[str],
    truth: Sequence[str],
    prediction: Sequence[str],
    spans_in: Callable[[Sequence[str]], set[WordSpan]] | None = None,
) -> Quote:
    """The sentence twice: with its true tags and with the predicted ones. Words far from an error are left out.

    It marks all that `spans_in` finds in the tags, or else the words whose tag is wrong.
    """
    wrong = [position for position, (one, other) in enumerate(zip(truth, prediction, strict=True)) if one != other]
    near = {position + shift for position in wrong for shift in range(-CONTEXT, CONTEXT + 1)}
    shown = set(sorted(position for position in near if 0 <= position < len(words))[:MAX_WORDS])
    if spans_in:
        true, predicted = spans_in(truth), spans_in(prediction)
    else:
        true, predicted = ({(str(tags[at]), at, at) for at in wrong} for tags in (truth, prediction))
    return Quote("", _marked(words, shown, true, predicted), _marked(words, shown, predicted, true))


def _marked(words: list[str], shown: set[int], spans: set[WordSpan], others: set[WordSpan]) -> list[Piece]:
    spaced = [f" {word}" for word in words]
    if isinstance(words, Words):  # raw text keeps its own spacing
        ends = [end for _, end in words.offsets]
        spaced = [words.text[start:end] for start, end in zip([0, *ends], ends, strict=False)]
    starts = {span[1]: span for span in spans}
    pieces: list[Piece] = []
    position, skipping = 0, False
    while position < len(words):
        span = starts.get(position)
        stop = span[2] + 1 if span else position + 1
        text, hidden = "".join(spaced[position:stop]), shown.isdisjoint(range(position, stop))
        if hidden:
            if not skipping:
                pieces.append(Piece(" …"))
        elif span:
            space = " " if text[:1].isspace() else ""
            pieces += [Piece(space), Piece(text.lstrip(), span[0], span not in others)]
        else:
            pieces.append(Piece(text))
        position, skipping = stop, hidden
    return pieces
