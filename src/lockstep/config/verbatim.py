"""Names stay as they were typed. YAML and Hydra would read `no` as False, `010` as 8 and `1.10` as 1.1."""

import re
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser

Place = tuple[str, ...]  # the keys that lead to a value
ITEM, KEY = "[item]", "[key]"  # end the place of a list's item, and of a mapping's key

COLUMN_KEYS = ("text", "label", "group", "weight")

# Put before a bare word, this makes Hydra read it as text.
_MARK = "__as_typed__"
_QUOTED_OR_BARE = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|(?:^|(?<=[\[{,:]))\s*([\w.+-]+)\s*(?=[\]},:]|$)""")


def is_name(place: Place, typed: str) -> bool:
    """Whether the unquoted word `typed` names a task, a label or a column at this place in the settings."""
    match place:
        case ("tasks", last) if last == KEY:
            return True
        case ("tasks", _, "labels" | "skip_labels", last) if last == ITEM:
            return True
        case ("tasks", _, "class_weights", last) | ("tasks", _, "options", "threshold", last) if last == KEY:
            return True
        case ("tasks", _, key, *rest) if key in (*COLUMN_KEYS, "joins"):
            unset = not rest and typed in ("", "~", "null", "Null", "NULL")
            position = key != "joins" and re.fullmatch("0|[1-9][0-9]*", typed)
            return not (unset or position)
    return False


def split_key(key: str) -> Place:
    """The parts of a dotted key. A label, as in `tasks.a.class_weights.1.5`, keeps its dots."""
    parts = key.split(".")
    return tuple(key.split(".", 3) if parts[0] == "tasks" and parts[2:3] == ["class_weights"] else parts)


def typed_value(key: str, text: str) -> Any:
    """The value of `key=text` on the command line: as Hydra reads it, except for names."""
    place = split_key(key)
    if place[0] != "tasks" or re.match(r"\w+\(", text):
        return _parsed(text)
    return _unmarked(_parsed(_QUOTED_OR_BARE.sub(lambda m: _MARK + m[1] if m[1] else m[0], text)), place)


def _parsed(text: str) -> Any:
    return OverridesParser.create().parse_override(f"key={text}").value()


def _unmarked(value: Any, place: Place) -> Any:
    if isinstance(value, dict):
        keys = [_unmarked(key, (*place, KEY)) for key in value]
        return {key: _unmarked(each, (*place, str(key))) for key, each in zip(keys, value.values(), strict=True)}
    if isinstance(value, list):
        return [_unmarked(each, (*place, ITEM)) for each in value]
    if not isinstance(value, str) or _MARK not in value:
        return value
    typed = value.replace(_MARK, "")
    is_word = re.fullmatch(rf"{_MARK}[\w.+-]+", value)
    return _parsed(typed) if is_word and not is_name(place, typed) else typed
