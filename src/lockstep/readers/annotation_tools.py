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
        case {"data": dict(data), "annotations": list(annotations)} | {
            "data": dict(data),
            "completions": list(annotations),
        }:
            return _label_studio(data, annotations, label)
        case {"data": str(text)} if "text" not in record:  # doccano before 1.5
            return record | {"text": text}, True
        case {"text": str()} if record.keys() & {"_input_hash", "spans", "accept", "ents"}:  # Prodigy, Doc.to_json
            # Their `tokens` are objects, and spans are in characters of `text`. Prodigy leaves out empty `spans`.
            flat = {key: value for key, value in record.items() if key != "tokens" or not _holds_objects(value)}
            spans: dict[str, Any] = (
                {"spans": []} if label and label.shape is Shape.TAGS and "ents" not in record else {}
            )
            unwanted = ("ignore",) if label and label.column == "answer" else ("ignore", "reject")
            return spans | flat, record.get("answer") not in unwanted
    return record, True


def _holds_objects(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _label_studio(data: dict[str, Any], annotations: list[Any], label: Field | None) -> tuple[dict[str, Any], bool]:
    """Each control's value goes under its name. `label` is the only control that suits the task."""
    done = [each for each in annotations if isinstance(each, dict) and not each.get("was_cancelled")]
    if not (done and label):
        return data | {"label": None}, False
    chosen = next((each for each in done if each.get("ground_truth")), done[-1])
    spans: dict[str, list[Any]] = {}
    others: dict[str, Any] = {}
    for result in chosen.get("result") or []:
        match result:
            case {"value": {"start": _, "labels": _} as span}:
                spans.setdefault(str(result.get("from_name")), []).append(span)
            case {"value": {"choices": value} | {"rating": value} | {"number": value}}:
                others[str(result.get("from_name"))] = value
    if label.column not in (None, "label"):  # a text with no entities has no result at all
        return (
            {str(label.column): []} if label.shape is Shape.TAGS and not spans else {}
        ) | data | spans | others, True
    if label.shape is Shape.TAGS:
        return data | {"label": [span for each in spans.values() for span in each]}, True
    if len(others) > 1 and "label" not in others:
        raise ValueError(f"the annotation has the controls {', '.join(others)}. Set `label` to one of them.")
    return data | {"label": others.get("label", next(iter(others.values()), None))}, True
