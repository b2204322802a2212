"""The import files of doccano and Label Studio, with the predictions as suggestions."""

import logging
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, Literal
from xml.etree import ElementTree

from lockstep.addons.predict.file_input import Line
from lockstep.addons.tables.writing import Record, SpooledTable
from lockstep.doc import Span
from lockstep.errors import InputError
from lockstep.readers.cells import is_empty_text
from lockstep.readers.columns import input_name, is_blank, optional_position
from lockstep.readers.suggestions import APPROVING, SUGGESTED_BY
from lockstep.readers.tag_roles import role_and_type
from lockstep.tasks.base import Task

log = logging.getLogger(__name__)

Tool = Literal["doccano", "label_studio"]
Answered = tuple[Line, Record]  # an input, and each task's result. Without a model there are none.

# For each `DocReader.annotation` that can be suggested, Label Studio's tag.
CONTROLS = {"label": "Choices", "labels": "Choices", "tags": "Labels", "links": "Relations"}
DOCCANO_PROJECTS = {
    ("Choices",): "Text Classification",
    ("Labels",): "Sequence Labeling",
    ("Choices", "Labels"): "Intent Detection and Slot Filling",
    ("Relations",): "Sequence Labeling, with relations",
    ("Labels", "Relations"): "Sequence Labeling, with relations",
}
# doccano takes these keys for its own, as it imports or exports. A column named `data` would replace the text.
DOCCANO_KEYS = ("label", "cats", "categories", "entities", "relations", "Comments", "data", "filename", "upload_name")


def make_room(cells: Record, taken: Collection[str]) -> Record:
    """`cells`, with `input_` before each name that the output needs. Such a cell is left out if it is empty."""
    kept = {}
    for name, cell in cells.items():
        if name not in taken:
            kept[name] = cell
        elif not (is_blank([cell]) or cell == []):
            while name in cells or name in taken:
                name = f"input_{name}"
            kept[name] = cell
    return kept


class ImportFile:
    """What both tools' files share. The constructor refuses `tasks` that the tool cannot hold."""

    def __init__(self, tasks: Mapping[str, Task]) -> None:
        self.tasks = tasks
        self.readers = {name: task.reader(task.spec).for_prediction() for name, task in tasks.items()}
        self.controls = {name: CONTROLS.get(str(reader.annotation)) for name, reader in self.readers.items()}
        for name, control in self.controls.items():
            if control is None:
                raise InputError(
                    f"format: an import file takes classes, spans and links, and {name} is {tasks[name].spec.kind}. "
                    "Choose another task with name=, or leave out format."
                )
        # A control is named as the task's label column, so that the export trains with the same settings.
        names = {name: task.spec.label if isinstance(task.spec.label, str) else "label" for name, task in tasks.items()}
        self.names = names if len(set(names.values())) == len(names) else {name: name for name in tasks}
        self.entity_types: dict[str, None] = {}  # of entities that no task of its own marks
        self.shown: dict[str, None] = {}  # the columns to show beside `text`

    def _data(self, line: Line) -> Record:
        """The row's cells, without those that would be read back as a label, and with the `text` to annotate."""
        (name, doc), cells = next(iter(line.query.items())), line.kept
        if any(other.texts != doc.texts for other in line.query.values()):
            raise InputError(f"format: {', '.join(line.query)} read different texts. Choose one task with name=.")
        texts, columns = {}, self.readers[name].input_columns()
        for column, text in zip(columns, doc.texts, strict=False):
            at = optional_position(column, list(cells))
            texts[input_name(column, len(columns)) if at is None else list(cells)[at]] = text
        taken = {SUGGESTED_BY, "text", "prediction", "entities", "relations", *self.names.values()}
        taken.update(*(reader.label_names for reader in self.readers.values()))
        if "text" in texts:  # it must come back as it is, so the other columns stand beside it
            self.shown |= dict.fromkeys(column for column in texts if column != "text")
        joined = doc.text if len(texts) == 1 else "\n".join(f"{column}: {text}" for column, text in texts.items())
        return make_room(cells, taken - texts.keys()) | {"text": joined} | texts

    def _marks(self, line: Line, results: Record) -> tuple[dict[tuple[str, Span], int], list[tuple[int, int, str]]]:
        """A number for each entity, by its task and span. Also each link, between those numbers."""
        ids: dict[tuple[str, Span], int] = {}

        def number(task: str, span: Span) -> int:
            if self.controls[task] == "Relations" and (joined := self.tasks[task].spec.joins) in self.tasks:
                task = str(joined)
            if self.controls[task] == "Relations":
                self.entity_types[span.label] = None
            return ids.setdefault((task, span), len(ids))

        links = []
        for name, result in results.items():
            for span in (*(line.query[name].spans or ()), *map(_span, result.get("entities", ()))):
                number(name, span)
            for link in result.get("relations", ()):
                links.append((number(name, _span(link["head"])), number(name, _span(link["tail"])), link["label"]))
        return ids, links


class Doccano(ImportFile):
    def __init__(self, tasks: Mapping[str, Task]) -> None:
        super().__init__(tasks)
        self.project = DOCCANO_PROJECTS.get(tuple(sorted(map(str, self.controls.values()))))
        if not self.project:
            raise InputError(f"format: no doccano project holds all of {', '.join(tasks)}. Choose one with name=.")

    def records(self, rows: Iterable[Answered]) -> Iterator[Record]:
        """doccano's import fails on a key that some rows lack, or on a null among numbers, so those get a ""."""
        with SpooledTable() as table:
            table.extend(self._records(rows))
            columns = table.columns
            for row in table:
                yield {name: "" if (cell := row.get(name)) is None or cell != cell else cell for name in columns}

    def _records(self, rows: Iterable[Answered]) -> Iterator[Record]:
        empty, suggests = 0, False
        for line, results in rows:
            if all(is_empty_text(doc.texts) for doc in line.query.values()):
                empty += 1
                continue
            record, suggests = make_room(self._data(line), DOCCANO_KEYS), suggests or bool(results)
            classes = [each for name in results if self.controls[name] == "Choices" for each in _classes(results[name])]
            ids, links = self._marks(line, results)
            spans = [[*(_in_utf16(record["text"], at) for at in (span.start, span.end)), span.label] for _, span in ids]
            if "Relations" in self.controls.values():
                keys = ("id", "start_offset", "end_offset", "label")
                record["entities"] = [dict(zip(keys, [at, *span], strict=True)) for at, span in enumerate(spans)]
                record["relations"] = [{"from_id": head, "to_id": tail, "type": label} for head, tail, label in links]
            else:
                record |= {"cats": classes, "entities": spans} if len(self.tasks) > 1 else {"label": classes or spans}
            yield record | ({SUGGESTED_BY: "lockstep"} if results else {})
        if empty:
            log.warning(f"leaving out {empty:,} rows with no text, which doccano does not take.")
        if suggests:
            log.info(f"Import the file as JSONL into a doccano project for {self.project}. {APPROVING}")


class LabelStudio(ImportFile):
    def records(self, rows: Iterable[Answered]) -> Iterator[Record]:
        return (self._record(line, results) for line, results in rows)

    def _record(self, line: Line, results: Record) -> Record:
        data, (ids, links) = self._data(line), self._marks(line, results)
        found = [
            self._result(name, "choices", {"choices": classes})
            for name in results
            if self.controls[name] == "Choices" and (classes := _classes(results[name]))
        ]
        for (name, span), number in ids.items():
            value = {"start": span.start, "end": span.end, "text": data["text"][span.start : span.end]}
            found.append(self._result(name, "labels", value | {"labels": [span.label]}) | {"id": f"span{number}"})
        for head, tail, label in links:
            ends = {"from_id": f"span{head}", "to_id": f"span{tail}"}
            found.append(ends | {"type": "relation", "direction": "right", "labels": [label]})
        scores = [result["score"] for result in results.values() if isinstance(result.get("score"), float)]
        prediction = {"model_version": "lockstep", "result": found} | ({"score": min(scores)} if scores else {})
        own_id = str(data.get("label_studio_id", data.get("id")))
        record: Record = {"id": int(own_id)} if own_id.isdecimal() else {}
        return record | {"data": data} | ({"predictions": [prediction]} if found else {})

    def _result(self, task: str, kind: str, value: Record) -> Record:
        return {"from_name": self.names[task], "to_name": "text", "type": kind, "value": value}

    def labelling_config(self) -> str:
        """Label Studio's labelling interface for the records so far."""
        view, add = ElementTree.Element("View"), ElementTree.SubElement
        for column in (*self.shown, "text"):
            add(view, "Text", name=column, value=f"${column}")
        for name, control in self.controls.items():
            about = {"name": self.names[name], "toName": "text"}
            if self.readers[name].annotation == "labels":
                about["choice"] = "multiple"
            controls = {str(control): _types(self.tasks[name])}
            if control == "Relations" and self.tasks[name].spec.joins not in self.tasks:
                controls["Labels"] = list(self.entity_types)
            for tag, labels in controls.items():
                element = add(view, tag, {} if tag == "Relations" else about)
                element.extend(ElementTree.Element(tag.removesuffix("s"), value=label) for label in labels)
        ElementTree.indent(view)
        return ElementTree.tostring(view, "unicode") + "\n"


def _types(task: Task) -> list[str]:
    """The labels that an annotator chooses from. A tagger has several tags for one type of entity."""
    if getattr(task, "entities", False):
        return list(dict.fromkeys(name for role, name in map(role_and_type, task.labels) if role != "O"))
    return list(task.labels)


def _classes(result: Record) -> list[str]:
    """There are none where the model abstains."""
    answer = result["prediction"]
    return [answer] if isinstance(answer, str) else list(answer or ())


def _span(entity: Mapping[str, Any]) -> Span:
    return Span(entity["start"], entity["end"], entity["label"])


def _in_utf16(text: str, offset: int) -> int:
    """doccano counts as JavaScript does, where most emoji are two units."""
    return len(text[:offset].encode("utf-16-le")) // 2
