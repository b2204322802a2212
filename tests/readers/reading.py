"""The reader of each kind, and its documents as plain values."""

import json

from lockstep.readers.sources import ReadOptions, locate
from lockstep.tasks.kinds import kind_of
from lockstep.tasks.spec import TaskSpec


def reader_of(kind, **keys):
    spec = TaskSpec(kind=kind, train="unused", **keys)
    return kind_of("t", spec).reader(spec)


CLASSES, SCORES, TAGGING = map(reader_of, ("classification", "regression", "tagging"))
TEXTS, WORDS = CLASSES.for_prediction(), TAGGING.for_prediction()
CSV = 'text,label\n"Café, good",1\nNA,0\nnull,\n'
CLEAN = [("Café, good", "1"), ("NA", "0"), ("null", None)]  # its rows


def label_of(doc, reader):
    """None for a row that has no label."""
    if not doc.meta.labelled:
        return None
    match reader.annotation:
        case "label" | "values":
            (label,) = doc.labels or doc.values
            return label
        case "answers":
            return [(doc.text[span.start : span.end], span.start) for span in doc.spans]
    return doc.label_names()


def values_of(docs, reader):
    """For each document, its inputs and then its label, if the reader reads one."""
    return [(*reader.inputs(doc), *[label_of(doc, reader)] * reader.labelled) for doc in docs]


def read_values(source, reader):
    return values_of(reader.read(source), reader)


def docs_in(file, content, reader, **options):
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(reader.read(locate(file.name, file.parent, ReadOptions(**options))))


def values_in(file, content, reader, **options):
    return values_of(docs_in(file, content, reader, **options), reader)


def jsonl(*records):
    return "".join(json.dumps(record) + "\n" for record in records)
