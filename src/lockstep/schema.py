"""Check settings against their types, and explain the first mistake in one line that names the key."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar, get_args, get_origin

from pydantic import BaseModel, ValidationError

from lockstep.errors import InputError, suggest

S = TypeVar("S", bound=BaseModel)


def validated(
    schema: type[S], tree: Any, prefix: str = "", refused: Mapping[str, str] | None = None, groups: Iterable[str] = ()
) -> S:
    """`tree` as an instance of `schema`, or else an `InputError`.

    Args:
        schema: The pydantic model.
        tree: Plain values.
        prefix: Goes before a key in the message, as in "tasks.intent.".
        refused: For keys that people expect and that do not exist, what to do instead.
        groups: Further names to suggest for a misspelt top-level key.
    """
    try:
        return schema.model_validate(tree)
    except ValidationError as error:
        raise InputError(_explain(error, schema, prefix, refused or {}, groups)) from None


def check_task_names(names: Iterable[Any]) -> None:
    for name in names:
        if not (isinstance(name, str) and re.fullmatch(r"\w[\w-]{0,63}", name)):
            raise InputError(f"tasks.{name}: a task's name is up to 64 letters, digits, _ and -.")


def checked_count(key: str, value: Any) -> Any:
    """`value`, if it is None or a whole number above 0."""
    if value is not None and not (isinstance(value, int) and value > 0):
        raise InputError(f"{key} is {value!r}; it should be a whole number above 0.")
    return value


def _explain(
    error: ValidationError, schema: type[BaseModel], prefix: str, refused: Mapping[str, str], groups: Iterable[str]
) -> str:
    # A misspelt key also makes the right one missing, and the misspelling is the cause.
    problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    first = problems[0]
    place, section = _locate(first["loc"], schema)
    key = (prefix + place).removesuffix(".")
    if key in refused:
        return f"{key} is not available: {refused[key]}"
    if first["type"] == "extra_forbidden":
        known = [*section.model_fields, *(groups if section is schema else ())]
        return f"{key} is not a setting. {suggest(first['loc'][-1], known)}"
    if first["type"] == "missing":
        return f"{key} is missing."
    if first["type"] == "value_error":
        return f"{key}: {first['msg'].removeprefix('Value error, ')}."
    reasons = [p["msg"] for p in problems if _locate(p["loc"], schema)[0] == place]
    wanted = dict.fromkeys(re.sub(r"^Input should be |, unable to .*| or instance of .*", "", each) for each in reasons)
    return f"{key} is {first['input']!r:.80}; it should be {', or '.join(wanted)}."


def _locate(location: tuple[int | str, ...], schema: type[BaseModel]) -> tuple[str, type[BaseModel]]:
    """The dotted key of an error, without the names of a union's members, and the section that it is in."""
    parts, node, section = [], schema, schema
    for part in location:
        if get_origin(node) is dict:
            node = get_args(node)[1]
        elif isinstance(node, type) and issubclass(node, BaseModel):
            section, field = node, node.model_fields.get(str(part))
            node = field.annotation if field else None  # type: ignore[assignment]
        else:
            break
        parts.append(str(part))
    return ".".join(parts), section
