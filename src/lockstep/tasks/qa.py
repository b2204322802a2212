"""Extractive question answering. Long contexts run in overlapping windows."""

import json
import math
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import numpy as np
import regex
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torchmetrics import Metric
from torchmetrics.functional.text import squad

from lockstep.errors import InputError
from lockstep.readers.cells import is_empty_text
from lockstep.readers.rows import Field, Row, Shape
from lockstep.readers.words import UNSPACED, split_words
from lockstep.tasks.base import Task
from lockstep.tasks.batch import Batch, Example
from lockstep.tasks.scores import Mean
from lockstep.tasks.spec import TaskSpec
from lockstep.tasks.survey import Doubt

UNANSWERABLE = "unanswerable"
ANSWER_WORDS = "words in the answer: "  # a trait, with their number
USUAL_OVERLAP, USUAL_ANSWER = 128, 30  # tokens
SLACK = 1.25  # an answer may be this much longer than the longest in training


class AnswerScore(Mean):
    """SQuAD's `exact_match` or `f1`, as a fraction. In scripts without spaces, each character counts as a word."""

    def __init__(self, score: str) -> None:
        super().__init__()
        self.score = score

    def update(self, predicted: list[str], true: list[list[str]]) -> None:  # type: ignore[override]
        for answer, answers in zip(predicted, true, strict=True):
            if regex.search(UNSPACED, "".join(answers)):
                answer, answers = _by_character(answer), list(map(_by_character, answers))
            target: Any = {"id": "0", "answers": {"text": answers or [""]}}
            super().update(squad({"id": "0", "prediction_text": answer}, target)[self.score].double() / 100)


def _by_character(text: str) -> str:
    """SQuAD's rules drop only ASCII punctuation, so the rest is dropped here."""
    return regex.sub(UNSPACED, r" \g<0> ", regex.sub(r"\p{P}", "", text))


class QuestionAnswering(Task):
    """Each window picks its classification token, which stands for "not here", then its context."""

    head = "span"
    targets_per = "window"
    label_shape = Shape.ANSWERS
    grouped_by = "context"
    default_metric = "f1"
    default_options: ClassVar = {"overlap": None, "max_answer_length": None}  # None follows the training answers
    loss_keys = ("weight", "label_smoothing")

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.labels = []
        if not self.tokenizer.pretrained.is_fast:
            raise self.error("kind", "qa needs character offsets, which this encoder's tokenizer does not give.")
        for key, least in (("overlap", 0), ("max_answer_length", 1)):
            value = self.options[key]
            if value is not None and (not isinstance(value, int) or value < least):
                raise self.error(f"options.{key}", f"{value!r} is not a number of tokens.")
        self.answers_by_words = {
            int(trait.removeprefix(ANSWER_WORDS)): rows
            for trait, rows in self.survey.traits.items()
            if trait.startswith(ANSWER_WORDS) and self.spec.release != 2
        }
        self.most_words = math.ceil(SLACK * max(self.answers_by_words, default=0))

    @classmethod
    def input_fields(cls, spec: TaskSpec) -> list[Field]:
        columns = ["question", "context"] if spec.text is None else spec.text_columns
        if len(columns) != 2:
            raise InputError(f"text: qa reads two columns, [question, context], and not {spec.text!r}.")
        return [Field("text", Shape.TEXT, column) for column in columns]

    @classmethod
    def fields(cls, spec: TaskSpec) -> list[Field]:
        column = "answers" if spec.label is None else spec.label_column
        return [*cls.input_fields(spec), Field("label", Shape.ANSWERS, column)]

    def group_keys(self, row: Row) -> list[Sequence[Any]]:
        return [[row.values[1]]]

    def strata(self, label: Any) -> Iterable[str]:
        return [] if label else [UNANSWERABLE]

    @classmethod
    def labels_in(cls, label: Any) -> Iterable[str]:
        return []

    @classmethod
    def traits_of(cls, label: Any) -> Iterable[str]:
        return [f"{ANSWER_WORDS}{len(split_words(label[0][0]))}" if label else UNANSWERABLE]

    def doubts(self) -> list[Doubt]:
        found = []
        room = self.max_length - self.tokenizer.special_tokens(2)
        for key, limit in (("options.max_answer_length", self.options["max_answer_length"]), ("max_length", room)):
            longer = {words: rows for words, rows in self.answers_by_words.items() if limit and words > limit}
            if longer:
                finding = f"{sum(longer.values()):,} training answers have over {limit} tokens, and cannot be predicted"
                remedy = f"The longest has {max(longer):,} words and marks. Raise tasks.{self.name}.{key}"
                found.append(Doubt("answers", f"{finding}. {remedy}."))
        return found

    @classmethod
    def is_empty(cls, inputs: Sequence[Any]) -> bool:
        return any(map(is_empty_text, inputs))

    @property
    def outputs(self) -> int:
        return 2

    def encode(self, rows: Sequence[Row]) -> list[Example]:
        questions = self.tokenizer.pieces([row.values[0] for row in rows])
        contexts = self.tokenizer.pretrained(
            [row.values[1] for row in rows], add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        parts = zip(rows, questions, contexts["input_ids"], contexts["offset_mapping"], strict=True)
        return [self._example(*part) for part in parts]

    def _example(self, row: Row, question: list[int], ids: list[int], offsets: list[tuple[int, int]]) -> Example:
        _, context, answers = row.values
        room = self.max_length - self.tokenizer.special_tokens(2)
        truncated = len(question) > room // 2
        question = question[: room // 2]
        room -= len(question)
        stride = room - self._overlap(room)
        starts = list(range(0, max(1, len(ids) - room + stride), stride))
        span = []
        if answers:
            text, begin = answers[0]
            span = [i for i, (left, right) in enumerate(offsets) if right > begin and left < begin + len(text)]
        windows, target = [], []
        for start in starts:
            part = ids[start : start + room]
            window = self.tokenizer.window(question, part, picks=range(len(part)))
            marker = self.tokenizer.pretrained.cls_token_id
            nowhere = window.ids.index(marker) if marker in window.ids else 0
            windows.append(window._replace(picks=[nowhere, *window.picks]))
            inside = span and start <= span[0] and span[-1] < start + room
            target += [span[0] - start + 1, span[-1] - start + 1] if inside else [0, 0]
        if span and not any(target) and self.spec.release != 2:  # no window holds the whole answer
            truncated = True
        note = {"context": context, "offsets": offsets, "starts": starts, "answers": [a for a, _ in answers or []]}
        return Example.of(windows, target, len(windows), truncated, json.dumps(note)).weighted(row.weight)

    def _overlap(self, room: int) -> int:
        """By default it is wide enough that a long answer lies whole in some window."""
        if self.options["overlap"] is not None:
            return min(self.options["overlap"], room // 2)
        return max(min(USUAL_OVERLAP, room // 2), min(math.ceil(SLACK * self.most_words), 3 * room // 4))

    def _by_window(self, logits: Tensor, batch: Batch) -> Sequence[Tensor]:
        return logits.split(np.diff(np.searchsorted(batch.picks, [*batch.starts, len(batch.ids)])).tolist())

    def loss(self, logits: Tensor, batch: Batch) -> Tensor:
        padded = pad_sequence(list(self._by_window(logits, batch)), batch_first=True, padding_value=-math.inf)
        log_probs = padded.log_softmax(1)  # [windows, positions, start and end]
        losses = -log_probs.gather(1, batch.tensor(batch.target.reshape(-1, 1, 2), torch.long)).squeeze(1)
        if smoothing := self.spec.label_smoothing:  # over each window's own positions, and not its padding
            real = padded != -math.inf
            losses = (1 - smoothing) * losses - smoothing * log_probs.where(real, 0).sum(1) / real.sum(1)
        return batch.weighted_sum(losses.mean(1), [len(example.lengths) for example in batch.examples])

    def decode(self, logits: Tensor, batch: Batch) -> list[dict[str, Any]]:
        windows = iter(self._by_window(logits, batch))
        notes = [json.loads(example.note) for example in batch.examples]
        return [self._answer(note, [next(windows) for _ in note["starts"]]) for note in notes]

    def _answer(self, note: dict[str, Any], windows: list[Tensor]) -> dict[str, Any]:
        best, nowhere, answer = -math.inf, 0.0, ""
        furthest = self._furthest_ends(note)
        for start, logits in zip(note["starts"], windows, strict=True):
            opens, closes = logits.log_softmax(0).T
            nowhere = min(nowhere, float(opens[0] + closes[0]))
            spans = opens[1:, None] + closes[None, 1:]
            tokens = torch.arange(start, start + len(spans))
            allowed = (tokens[:, None] <= tokens) & (tokens <= furthest[tokens, None])
            spans = spans.masked_fill(~allowed, -math.inf)
            if spans.numel() and spans.max() > best:
                first, last = divmod(int(spans.argmax()), len(spans))
                best = float(spans.max())
                answer = note["context"][note["offsets"][start + first][0] : note["offsets"][start + last][1]]
        if UNANSWERABLE in self.survey.traits and nowhere > best:
            best, answer = nowhere, ""
        return {"prediction": answer.strip(), "score": math.exp(best)}

    def _furthest_ends(self, note: dict[str, Any]) -> Tensor:
        """For each token of the context, the last one at which an answer that starts there may end."""
        limit, tokens = self.options["max_answer_length"], np.arange(len(note["offsets"]))
        if limit is not None:
            return torch.from_numpy(tokens + limit - 1)
        word_ends = [end for _, end in split_words(note["context"]).offsets]
        words = np.searchsorted(word_ends, [start for start, _ in note["offsets"]], "right")  # each token's word
        by_words = np.searchsorted(words, words + self.most_words) - 1
        return torch.from_numpy(np.maximum(tokens + USUAL_ANSWER - 1, by_words))

    def metrics(self) -> dict[str, Metric]:
        return {"exact_match": AnswerScore("exact_match"), "f1": AnswerScore("f1")}

    def metric_inputs(self, logits: Tensor, batch: Batch) -> tuple[list[str], list[list[str]]]:
        predicted = [decoded["prediction"] for decoded in self.decode(logits, batch)]
        return predicted, [json.loads(example.note)["answers"] for example in batch.examples]

    def truth(self, example: Example) -> str:
        return next(iter(json.loads(example.note)["answers"]), "")
