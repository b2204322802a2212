"""The JSON records of doccano, Label Studio, Prodigy and spaCy, as flat records with a text and a label."""

from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

from lockstep.addons.formats.annotators import agreed_results
from lockstep.readers.columns import Request
from lockstep.readers.json_records import Flat

PATH_SEPARATOR = " / "  # as Label Studio shows a Taxonomy's paths


class AnnotationTools:
    """Flattens the records of one file. `records` reads them all again, which only Prodigy's binary recipes need."""

    def __init__(self, records: Callable[[], Iterable[tuple[int, Any]]], request: Request) -> None:
        label = request.column("label")
        self.records, self.annotation, self.labels = records, request.annotation, request.labels
        self.reads_label, self.column = label is not None, label.name if label else None
        self.request = request

    def flattened(self, record: Any) -> Flat:
        """A record of any other origin is returned as it is."""
        match record:
            # `completions` is Label Studio's older name for them.
            case {"data": dict(data), "annotations": list(done)} | {"data": dict(data), "completions": list(done)}:
                results, remarks = agreed_results(done, self.request)
                return Flat(*self._label_studio(data if self.reads_label else _with_id(data, record), results), remarks)
            case {"data": dict()} if record.keys() <= {"id", "data", "meta", "predictions"}:  # a file to import
                return self.flattened(record | {"annotations": []})
            case {"suggested_by": _} if isinstance(self.column, str):  # doccano has its own names for the labels
                own = {"tags": "entities", "links": "relations"}.get(str(self.annotation), "cats")
                return Flat({self.column: record.get(own, record.get("label"))} | record)
            case {"cats": list(classes), "entities": list()} if self.annotation == "label":  # doccano's intents
                return Flat({"label": classes} | record)
            case [str(text), {"entities": _} | {"cats": _} as annotations]:  # spaCy's training tuples
                return Flat({"text": text, **annotations})
            case {"data": str(text)} if "text" not in record:  # doccano before 1.5
                return Flat(record | {"text": text})
            case {"answer": _} if self._takes_binary_answers and _is_binary_answer(record):
                return Flat(*self._binary_answer(record))
            case {"text": str()} if record.keys() & {"_input_hash", "spans", "accept", "ents"}:  # also Doc.to_json
                return Flat(*self._prodigy(record))
        return Flat(record)

    def _prodigy(self, record: dict[str, Any]) -> tuple[dict[str, Any], bool]:
        flat = dict(record)
        tokens = record.get("tokens")
        if isinstance(tokens, list) and all(isinstance(token, dict) for token in tokens):
            del flat["tokens"]  # these are objects and not words, and the spans count characters of `text`
        if self.annotation in ("tags", "links") and "ents" not in record:
            flat = {"spans": []} | flat  # Prodigy leaves out empty `spans`
        unwanted = ("ignore",) if self.column == "answer" else ("ignore", "reject")
        return flat, record.get("answer") not in unwanted

    # In Prodigy's binary recipes, `label` is the question that was asked of a text, and `answer` is the reply.

    @property
    def _takes_binary_answers(self) -> bool:
        return self.annotation in ("label", "labels") and self.column in (None, "label")

    @cached_property
    def _replies(self) -> dict[str, dict[str, bool]]:
        """For each text, the last reply to each question. A text may be asked about anywhere in the file."""
        replies: dict[str, dict[str, bool]] = {}
        for _, record in self.records():
            if _is_binary_answer(record) and record["answer"] != "ignore":
                replies.setdefault(record["text"], {})[record["label"]] = record["answer"] == "accept"
        return replies

    @cached_property
    def _has_one_question(self) -> bool:
        return len({question for each in self._replies.values() for question in each}) == 1

    def _binary_answer(self, record: dict[str, Any]) -> tuple[dict[str, Any], bool]:
        if record["answer"] == "ignore":
            return record, False
        if self.annotation == "labels":
            return record | {"label": self._replies[record["text"]]}, True
        if record["answer"] == "accept":
            return record, True
        others = [name for name in self.labels if name != record["label"]]
        opposite = others[0] if len(others) == 1 else f"not {record['label']}"
        return record | {"label": opposite}, self._has_one_question  # among more classes, "no" names none

    def _label_studio(self, data: dict[str, Any], results: list[Any] | None) -> tuple[dict[str, Any], bool]:
        """Each control's value goes under its name. `label` is the only control that suits the request."""
        if self.annotation == "links":
            return data | _entities_and_relations(results or []), results is not None
        if not self.reads_label:
            return data, False
        if results is None:
            return data | {self.column if isinstance(self.column, str) else "label": None}, False
        spans, others = _controls(results)
        all_spans = [span for each in spans.values() for span in each]
        if self.annotation == "answers" and self.column not in data.keys() | spans.keys():
            return data | {str(self.column): all_spans}, True
        if self.column not in (None, "label"):
            if self.annotation == "tags" and not spans:  # a text with no entities has no result at all
                data = {str(self.column): []} | data
            return data | spans | others, True
        if self.annotation == "tags":
            return data | {"label": all_spans}, True
        if "label" in others:
            return data | {"label": others["label"]}, True
        if len(others) > 1:
            raise ValueError(f"the annotation has the controls {', '.join(others)}. Set `label` to one of them.")
        return data | {"label": next(iter(others.values()), None)}, True


def spacy_tuples(document: Any, path: Path) -> Any:
    """The training tuples in a file of the NER Annotator for spaCy. Any other `document` is returned as it is."""
    is_export = isinstance(document, dict) and document.keys() == {"classes", "annotations"}
    return document["annotations"] if is_export else document


def _with_id(data: dict[str, Any], task: dict[str, Any]) -> dict[str, Any]:
    """The id of a task in Label Studio is the column `id`, unless its data has another."""
    if "id" not in task:
        return data
    return {"id" if data.get("id", task["id"]) == task["id"] else "label_studio_id": task["id"]} | data


def _is_binary_answer(record: Any) -> bool:
    match record:
        case {"text": str(), "label": str(), "answer": "accept" | "reject" | "ignore"}:
            return "accept" not in record  # which holds the choices of the other recipes
    return False


def taxonomy_labels(cell: Any) -> list[str]:
    """A label for each path of a Label Studio Taxonomy. Empty for any other cell."""
    match cell:
        case {"taxonomy": list(paths)} | [{"taxonomy": list(paths)}]:
            return taxonomy_labels(paths)
        case [list(), *_] if all(isinstance(path, list) and set(map(type, path)) == {str} for path in cell):
            return [PATH_SEPARATOR.join(path) for path in cell]
    return []


def _controls(results: Iterable[Any]) -> tuple[dict[str, list[Any]], dict[str, Any]]:
    """By each control's name: the spans that it marked, and the choices or the number that it gave."""
    spans: dict[str, list[Any]] = {}
    others: dict[str, Any] = {}
    for result in results:
        match result:
            case {"value": {"start": _, "labels": _} | {"start": _, "taxonomy": _} as span}:
                spans.setdefault(str(result.get("from_name")), []).append(span)
            case {"value": {"start": _}}:  # a choice or a number about one region says nothing about the text
                pass
            case {"value": {"taxonomy": value} | {"choices": value} | {"rating": value} | {"number": value}}:
                others[str(result.get("from_name"))] = value
    return spans, others


def _entities_and_relations(results: Iterable[Any]) -> dict[str, Any]:
    """A relation belongs to no control, and names its two regions by the ids of their results."""
    results = [result for result in results if isinstance(result, dict)]
    entities = [
        span | {"id": result.get("id")}
        for result in results
        for spans in _controls([result])[0].values()
        for span in spans
    ]
    return {"entities": entities, "relations": [result for result in results if result.get("type") == "relation"]}
