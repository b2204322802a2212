"""The JSON records of doccano, Label Studio, Prodigy and spaCy, as flat records with a text and a label."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

from lockstep.readers.rows import Field, Shape

PATH_SEPARATOR = " / "  # as Label Studio shows a Taxonomy's paths


def flattened(record: Any, label: Field | None) -> tuple[Any, bool]:
    """A flat record, and whether it is labelled. A record of any other origin is returned as it is.

    Args:
        record: One parsed record.
        label: The task's label field, or None when predicting.
    """
    if task := label_studio_task(record):
        return _label_studio(*task, label)
    match record:
        case [str(text), {"entities": _} | {"cats": _} as annotations]:  # spaCy's training tuples
            return {"text": text, **annotations}, True
        case {"data": str(text)} if "text" not in record:  # doccano before 1.5
            return record | {"text": text}, True
        case {"text": str()} if record.keys() & {"_input_hash", "spans", "accept", "ents"}:  # Prodigy, Doc.to_json
            return _prodigy(record, label)
    return record, True


def _prodigy(record: dict[str, Any], label: Field | None) -> tuple[dict[str, Any], bool]:
    flat = dict(record)
    tokens = record.get("tokens")
    if isinstance(tokens, list) and all(isinstance(token, dict) for token in tokens):
        del flat["tokens"]  # these are objects and not words, and the spans count characters of `text`
    if label and label.shape is Shape.TAGS and "ents" not in record:
        flat = {"spans": []} | flat  # Prodigy leaves out empty `spans`
    unwanted = ("ignore",) if label and label.column == "answer" else ("ignore", "reject")
    return flat, record.get("answer") not in unwanted


class BinaryAnswers:
    """In Prodigy's binary recipes, `label` is the question that was asked of a text, and `answer` is the reply.

    Args:
        records: Reads all of the file's records again, as a text may be asked about anywhere in it.
        label: The task's label field, or None when predicting.
    """

    def __init__(self, records: Callable[[], Iterable[tuple[int, Any]]], label: Field | None) -> None:
        self.records = records
        self.label: Field | None = None
        if label and label.shape in (Shape.LABEL, Shape.LABELS) and label.column in (None, "label"):
            self.label = None if label.release == 2 else label

    @staticmethod
    def _is_binary(record: Any) -> bool:
        match record:
            case {"text": str(), "label": str(), "answer": "accept" | "reject" | "ignore"}:
                return "accept" not in record  # which holds the choices of the other recipes
        return False

    @cached_property
    def _replies(self) -> dict[str, dict[str, bool]]:
        """For each text, the last reply to each question."""
        replies: dict[str, dict[str, bool]] = {}
        for _, record in self.records():
            if self._is_binary(record) and record["answer"] != "ignore":
                replies.setdefault(record["text"], {})[record["label"]] = record["answer"] == "accept"
        return replies

    @cached_property
    def _has_one_question(self) -> bool:
        return len({question for each in self._replies.values() for question in each}) == 1

    def flattened(self, record: Any) -> tuple[dict[str, Any], bool] | None:
        """The record with the label that its reply means, and whether it has one. None for any other record."""
        if self.label is None or not self._is_binary(record):
            return None
        if record["answer"] == "ignore":
            return record, False
        if self.label.shape is Shape.LABELS:
            return record | {"label": self._replies[record["text"]]}, True
        if record["answer"] == "accept":
            return record, True
        others = [name for name in self.label.names if name != record["label"]]
        opposite = others[0] if len(others) == 1 else f"not {record['label']}"
        return record | {"label": opposite}, self._has_one_question  # among more classes, "no" names none


def taxonomy_labels(cell: Any) -> list[str]:
    """A label for each path of a Label Studio Taxonomy. Empty for any other cell."""
    match cell:
        case {"taxonomy": list(paths)} | [{"taxonomy": list(paths)}]:
            return taxonomy_labels(paths)
        case [list(), *_] if all(isinstance(path, list) and set(map(type, path)) == {str} for path in cell):
            return [PATH_SEPARATOR.join(path) for path in cell]
    return []


def label_studio_task(record: Any) -> tuple[dict[str, Any], dict[str, Any] | None] | None:
    """The data and the final annotation of a record of Label Studio's. None for any other record."""
    match record:
        # `completions` is its older name for them.
        case {"data": dict(data), "annotations": list(done)} | {"data": dict(data), "completions": list(done)}:
            return data, _final_annotation(done)
    return None


def _label_studio(
    data: dict[str, Any], annotation: dict[str, Any] | None, label: Field | None
) -> tuple[dict[str, Any], bool]:
    """Each control's value goes under its name. `label` is the only control that suits the task."""
    if annotation is None or label is None:
        return data | {"label": None}, False
    spans, others = controls(annotation, label.release)
    all_spans = [span for each in spans.values() for span in each]
    if label.shape is Shape.ANSWERS and label.release != 2 and label.column not in data.keys() | spans.keys():
        return data | {str(label.column): all_spans}, True
    if label.column not in (None, "label"):
        if label.shape is Shape.TAGS and not spans:  # a text with no entities has no result at all
            data = {str(label.column): []} | data
        return data | spans | others, True
    if label.shape is Shape.TAGS:
        return data | {"label": all_spans}, True
    if "label" in others:
        return data | {"label": others["label"]}, True
    if len(others) > 1:
        raise ValueError(f"the annotation has the controls {', '.join(others)}. Set `label` to one of them.")
    return data | {"label": next(iter(others.values()), None)}, True


def _final_annotation(annotations: list[Any]) -> dict[str, Any] | None:
    """The ground truth, or else the last one that was not cancelled."""
    done = [each for each in annotations if isinstance(each, dict) and not each.get("was_cancelled")]
    for annotation in done:
        if annotation.get("ground_truth"):
            return annotation
    return done[-1] if done else None


def controls(annotation: dict[str, Any], release: int | None) -> tuple[dict[str, list[Any]], dict[str, Any]]:
    """By each control's name: the spans that it marked, and the choices or the number that it gave."""
    spans: dict[str, list[Any]] = {}
    others: dict[str, Any] = {}
    for result in annotation.get("result") or []:
        match result:
            case {"value": {"start": _, "labels": _} as span}:
                spans.setdefault(str(result.get("from_name")), []).append(span)
            case {"value": {"start": _, "taxonomy": _} as span} if release != 2:
                spans.setdefault(str(result.get("from_name")), []).append(span)
            case {"value": {"taxonomy": paths}} if release != 2:
                others[str(result.get("from_name"))] = paths
            case {"value": {"choices": value} | {"rating": value} | {"number": value}}:
                others[str(result.get("from_name"))] = value
    return spans, others
