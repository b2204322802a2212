"""Read typed values and config files so that names stay as they were written.

YAML and Hydra would read the label `no` as False, `010` as 8 and `1.10` as 1.1.
"""

import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from omegaconf import OmegaConf

from lockstep.errors import InputError

Place = tuple[str, ...]  # the keys that lead to a value
ITEM, KEY = "[item]", "[key]"  # end the place of a list's item, and of a mapping's key

COLUMN_KEYS = ("text", "label", "group", "weight")
# Files of these groups set keys at the top level, so `# @package _global_` may be left out.
GLOBAL_GROUPS = ("task", "experiment", "hparams_search", "cluster", "logger", "speed", "debug")
TEXT_TAG, MERGE_TAG = "tag:yaml.org,2002:str", "tag:yaml.org,2002:merge"

# Put before a bare word, this makes Hydra read it as text.
_MARK = "__as_typed__"
_QUOTED_OR_BARE = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|(?:^|(?<=[\[{,:]))\s*([\w.+-]+)\s*(?=[\]},:]|$)""")


def literal(text: str) -> str:
    """Keep `${` from being read as an interpolation."""
    if text == "???":  # OmegaConf's mark for a missing value, which it has no escape for
        return "${oc.select:_,'???'}"
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def escaped(value: Any) -> Any:
    """`value` as plain containers whose text, such as a label, OmegaConf leaves as it is."""
    if hasattr(value, "tolist"):  # a NumPy number or array
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key.item() if hasattr(key, "item") else key: escaped(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [escaped(each) for each in value]
    return literal(str(value)) if isinstance(value, str | Path) else value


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
    if parts[0] == "tasks" and parts[2:3] == ["class_weights"]:
        parts = key.split(".", 3)
    return tuple(parts)


def typed_value(key: str, text: str) -> Any:
    """The value of `key=text` on the command line: as Hydra reads it, except for names."""
    place = split_key(key)
    if place[0] != "tasks" or re.match(r"\w+\(", text):
        return _parsed(text)
    marked = _QUOTED_OR_BARE.sub(lambda found: _MARK + found[1] if found[1] else found[0], text)
    return _unmarked(_parsed(marked), place)


def _parsed(text: str) -> Any:
    return _override(text).value()


@cache  # Hydra's parser is slow, and a command asks for its values many times
def _override(text: str) -> Override:
    return OverridesParser.create().parse_override(f"key={text}")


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


def read_config(file: Path, group: str) -> tuple[Any, str | None]:
    """The content of a file of the config group `group`, and its package: the key that Hydra puts it under."""
    text, root = _read_yaml(file)
    if header := re.search(r"(?m)^[ \t]*#\s*@package:?[ \t]+(\S+)", text):
        package = header[1]
    else:
        package = "_global_" if group in GLOBAL_GROUPS else None
    if root is None or not root.value:
        return OmegaConf.create(), package
    if not isinstance(root, yaml.MappingNode):
        raise InputError(f"{file} must hold lines of `key: value`, not a list or plain text.")
    place = tuple(part for part in (package or "").split(".") if part not in ("", "_global_"))
    _quote_names(root, place, file)
    return OmegaConf.create(yaml.serialize(root)), package


def _read_yaml(file: Path) -> tuple[str, yaml.Node | None]:
    """The file's text, and its tree, in which each word is still as it was typed."""
    try:
        text = file.read_text(encoding="utf-8-sig")
        return text, yaml.compose(text, yaml.SafeLoader)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{file}, line {line}: the text is not UTF-8. Save the file as UTF-8.") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise InputError(f"{file}, line {line}: this is not valid YAML: {error.reason}.") from None
    except yaml.MarkedYAMLError as error:
        assert error.problem_mark
        begun = f" ({error.context}, from line {error.context_mark.line + 1})" if error.context_mark else ""
        line = error.problem_mark.line + 1
        raise InputError(f"{file}, line {line}: this is not valid YAML: {error.problem}{begun}.") from None


def _quote_names(node: yaml.Node, place: Place, file: Path) -> None:
    """Quote the names of tasks, labels and columns."""
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _quote_names(item, (*place, ITEM), file)
    elif isinstance(node, yaml.MappingNode):
        _check_keys(node, file)
        for key, value in node.value:
            if key.tag == MERGE_TAG:  # `<<:` takes a mapping, or a list of them
                for merged in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    _quote_names(merged, place, file)
            else:
                _quote_names(key, (*place, KEY), file)
                _quote_names(value, (*place, str(key.value)), file)
    elif is_name(place, node.value):
        assert isinstance(node, yaml.ScalarNode)
        node.tag, node.style = TEXT_TAG, '"'
        if node.value == "???" and place[-1] == ITEM:
            node.value = literal(node.value)


def _check_keys(mapping: yaml.MappingNode, file: Path) -> None:
    lines: dict[str, int] = {}
    for key, _ in mapping.value:
        name, line = str(key.value), key.start_mark.line + 1
        if name in lines and key.tag != MERGE_TAG:
            raise InputError(f"{file}, line {line}: {name!r} is given twice, first on line {lines[name]}.")
        if name.startswith("\xa0") and not key.style:
            raise InputError(f"{file}, line {line}: the line is indented with no-break spaces. Use plain spaces.")
        lines[name] = line
