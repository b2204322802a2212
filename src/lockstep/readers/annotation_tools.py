"""The JSON records of doccano, Label Studio, Prodigy and spaCy, as flat records with a text and a label."""

from typing import Any

from lockstep.readers.rows import Field, Shape


def flattened(record: Any, label: Field | None) -> tuple[Any, bool]:
    """A flat record, and whether it is labelled. A record of any other origin is returned as it is.

    Args:
        record: One parsed record.
        label: The task's label field, or None when predicting.
    """
    match record:
        case [str(text), {"entities": _} | {"cats": _} as annotations]:  # spaCy's training tuples
            return {"text": text, **annotations}, True
        case {"data": dict(data), "annotations": list(annotations)}:
            return _label_studio(data, annotations, label)
        case {"data": dict(data), "completions": list(annotations)}:  # its older name for them
            return _label_studio(data, annotations, label)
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


def _label_studio(data: dict[str, Any], annotations: list[Any], label: Field | None) -> tuple[dict[str, Any], bool]:
    """Each control's value goes under its name. `label` is the only control that suits the task."""
    annotation = _final_annotation(annotations)
    if annotation is None or label is None:
        return data | {"label": None}, False
    spans, others = _controls(annotation)
    if label.column not in (None, "label"):
        if label.shape is Shape.TAGS and not spans:  # a text with no entities has no result at all
            data = {str(label.column): []} | data
        return data | spans | others, True
    if label.shape is Shape.TAGS:
        return data | {"label": [span for each in spans.values() for span in each]}, True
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


def _controls(annotation: dict[str, Any]) -> tuple[dict[str, list[Any]], dict[str, Any]]:
    """By each control's name: the spans that it marked, and the choices or the number that it gave."""
    spans: dict[str, list[Any]] = {}
    others: dict[str, Any] = {}
    for result in annotation.get("result") or []:
        match result:
            case {"value": {"start": _, "labels": _} as span}:
                spans.setdefault(str(result.get("from_name")), []).append(span)
            case {"value": {"choices": value} | {"rating": value} | {"number": value}}:
                others[str(result.get("from_name"))] = value
    return spans, others
