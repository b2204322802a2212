"""Extractive question answering. Long contexts run in overlapping windows."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import regex
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from lockstep.addons.qa.reader import AnswerReader
from lockstep.addons.raw_text.bad_marks import MarkStatistics
from lockstep.addons.raw_text.cutting import CutsText
from lockstep.addons.raw_text.words import UNSPACED, split_words
from lockstep.doc import Doc, Offsets, Span
from lockstep.tasks.base import Task
from lockstep.tasks.batch import Batch, Example, Segments
from lockstep.tasks.labels import Doubt, Labels, Survey

if TYPE_CHECKING:
    from torchmetrics import Metric

USUAL_OVERLAP, USUAL_ANSWER = 128, 30  # tokens
SLACK = 1.25  # an answer may be this much longer than the longest in training
_CHARACTER = regex.compile(r"\X")


class QuestionAnswering(CutsText):
    """Each window picks its classification token, which stands for "not here", then its context.

    Attributes:
        most_words: Of an answer, unless it has no more than `USUAL_ANSWER` tokens.
    """

    reader = AnswerReader
    head = "span"
    targets_per = "window"
    outputs = 2
    default_metric = "f1"
    loss_keys = ("weight", "label_smoothing")
    grouped_by = "context"
    span_is = "answer"

    class Options(Task.Options):
        overlap: NonNegativeInt | None = None  # None follows the training answers, here and below
        max_answer_length: PositiveInt | None = None

    @dataclass
    class Statistics(MarkStatistics):
        unanswerable: int = 0
        answer_words: dict[str, int] = field(default_factory=Counter)  # rows, by the words in their first answer

        def add(self, doc: Doc) -> None:
            super().add(doc)
            self.unanswerable += not doc.spans
            for answer in _answers(doc)[:1]:
                self.answer_words[str(len(split_words(answer)))] += 1

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        if not self.tokenizer.pretrained.is_fast:
            raise self.error("kind", "qa needs character offsets, which this encoder's tokenizer does not give.")
        self.labels, self.statistics = Labels(), self.Statistics.of(self.survey)
        self.settle_words()
        longest = max(map(int, self.statistics.answer_words), default=0)
        self.most_words = self.decided.of_kind.setdefault("most_words", math.ceil(SLACK * longest))

    def encode(self, docs: Sequence[Doc]) -> list[Example]:
        questions = self.tokenizer.pieces([doc.texts[0] for doc in docs])
        contexts = self.tokenizer.pretrained(
            [doc.text for doc in docs], add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        parts = zip(docs, questions, contexts["input_ids"], contexts["offset_mapping"], strict=True)
        return [self._example(*part) for part in parts]

    def _example(self, doc: Doc, question: list[int], ids: list[int], offsets: list[Offsets]) -> Example:
        room = self.max_length - self.tokenizer.special_tokens(2)
        truncated = len(question) > room // 2
        question = question[: room // 2]
        room -= len(question)
        stride = room - self._overlap(room)
        span = []
        for answer in (self.widened(doc).spans or [])[:1]:
            span = [i for i, (left, right) in enumerate(offsets) if right > answer.start and left < answer.end]
        windows, target, picked = [], [], []
        for start in range(0, max(1, len(ids) - room + stride), stride):
            part = ids[start : start + room]
            window = self.tokenizer.window(question, part, picks=range(len(part)))
            marker = self.tokenizer.pretrained.cls_token_id
            nowhere = window.ids.index(marker) if marker in window.ids else 0
            windows.append(window._replace(picks=[nowhere, *window.picks]))
            picked += [(0, 0), *offsets[start : start + room]]
            inside = span and start <= span[0] and span[-1] < start + room
            target += [span[0] - start + 1, span[-1] - start + 1] if inside else [0, 0]
        has_no_window = bool(span) and not any(target)
        return Example.of(windows, target, len(windows), truncated or has_no_window, picked)

    def _overlap(self, room: int) -> int:
        """By default it is wide enough that a long answer lies whole in some window."""
        if self.options.overlap is not None:
            return min(self.options.overlap, room // 2)
        return max(min(USUAL_OVERLAP, room // 2), min(math.ceil(SLACK * self.most_words), 3 * room // 4))

    def loss(self, logits: Tensor, batch: Batch) -> Tensor:
        windows = Segments(batch.picks_per_window, batch)
        log_probs = windows.log_softmax(logits)  # [picks, start and end]
        answers = windows.starts[:, None] + batch.target.reshape(-1, 2).astype(np.int64)
        losses = -log_probs.gather(0, batch.tensor(answers))
        if smoothing := self.spec.label_smoothing:
            losses = (1 - smoothing) * losses - smoothing * windows.mean(log_probs)
        return batch.weighted_sum(losses.mean(1), batch.windows_per_example)

    def metrics(self) -> dict[str, "Metric"]:
        from lockstep.tasks.scores import Mean

        return {name: Mean(partial(answer_score, name)) for name in ("exact_match", "f1")}

    def metric_inputs(self, logits: Tensor, batch: Batch) -> tuple[list[str], list[list[str]]]:
        true = [_answers(self.widened(example.doc)) for example in batch.examples]
        return list(map(self.answer, batch.decoded(self, logits))), true

    def decode(self, logits: Tensor, batch: Batch) -> list[Doc]:
        log_probs = Segments(batch.picks_per_window, batch).log_softmax(logits).numpy()
        windows = iter(np.split(log_probs, np.cumsum(batch.picks_per_window)[:-1]))
        return [self._predicted(example, [next(windows) for _ in example.lengths]) for example in batch.examples]

    def _predicted(self, example: Example, windows: list[np.ndarray]) -> Doc:
        best, nowhere, start, end, text = -math.inf, 0.0, 0, 0, example.doc.text
        word_ends = np.array([end for _, end in split_words(text)], int)
        by_window = np.split(np.reshape(example.offsets, (-1, 2)), np.cumsum(list(map(len, windows)))[:-1])
        for log_probs, offsets in zip(windows, by_window, strict=True):
            nowhere = min(nowhere, float(log_probs[0].sum()))
            if len(log_probs) > 1:
                words = np.searchsorted(word_ends, offsets[1:, 0], "right")
                score, first, final = self._likeliest(log_probs[1:], words)
                if score > best:
                    best, start, end = score, int(offsets[1 + first, 0]), int(offsets[1 + final, 1])
        if start < end and (last := _CHARACTER.match(text, end - 1)):  # a tokenizer may strip a combining mark
            end = last.end()
        if self.statistics.unanswerable and nowhere > best:
            best, end = nowhere, start
        answer = text[start:end]
        found = [Span(end - len(answer.lstrip()), start + len(answer.rstrip()))] if answer.strip() else []
        return Doc(example.doc.texts, spans=found, scores=[math.exp(best)])

    def _likeliest(self, log_probs: np.ndarray, words: np.ndarray) -> tuple[float, int, int]:
        """The log-probability, first token and last token of a window's best answer that is not too long.

        `words` has the number of each token's word.
        """
        tokens = np.arange(len(words))
        furthest = tokens + (self.options.max_answer_length or USUAL_ANSWER) - 1
        if self.options.max_answer_length is None:
            furthest = np.maximum(furthest, np.searchsorted(words, words + self.most_words) - 1)
        furthest = furthest.clip(max=len(words) - 1)
        lasts = np.minimum(tokens[:, None] + np.arange((furthest - tokens).max() + 1), furthest[:, None])
        scores = log_probs[:, :1] + log_probs[lasts, 1]
        first, place = divmod(int(scores.argmax()), scores.shape[1])
        return float(scores[first, place]), first, int(lasts[first, place])

    def answer(self, doc: Doc) -> Any:
        return None if doc.spans is None else next(iter(_answers(doc)), "")

    # Optional protocols

    def group_keys(self, doc: Doc) -> list[Sequence[str]]:
        return [[doc.text]]

    def strata(self, doc: Doc) -> Iterable[str]:
        return [] if doc.spans else ["unanswerable"]

    def check_set(self, found: Survey) -> list[str]:
        return self.check_marks(found)

    def doubts(self) -> list[Doubt]:
        found = self.doubts_about_marks()
        by_words = {int(words): rows for words, rows in self.statistics.answer_words.items()}
        room = self.max_length - self.tokenizer.special_tokens(2)
        for key, limit in (("options.max_answer_length", self.options.max_answer_length), ("max_length", room)):
            if longer := {words: rows for words, rows in by_words.items() if limit and words > limit}:
                finding = f"{sum(longer.values()):,} training answers have over {limit} tokens, and cannot be predicted"
                remedy = f"The longest has {max(longer):,} words and marks. Raise tasks.{self.name}.{key}"
                found.append(Doubt("answers", f"{finding}. {remedy}."))
        return found


def _answers(doc: Doc) -> list[str]:
    return doc.text_at((span.start, span.end) for span in doc.spans or ())


def answer_score(name: str, answer: str, true: list[str]) -> list[float]:
    """SQuAD's `exact_match` or `f1`, as a fraction. In scripts without spaces, each character counts as a word."""
    from torchmetrics.functional.text import squad

    if regex.search(UNSPACED, "".join(true)):
        answer, true = _by_character(answer), list(map(_by_character, true))
    target: Any = {"id": "0", "answers": {"text": true or [""]}}
    return [float(squad({"id": "0", "prediction_text": answer}, target)[name]) / 100]


def _by_character(text: str) -> str:
    """SQuAD's rules drop only ASCII punctuation, so the rest is dropped here."""
    return regex.sub(UNSPACED, r" \g<0> ", regex.sub(r"\p{P}", "", text))
