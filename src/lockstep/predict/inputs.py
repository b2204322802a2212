"""What a caller gives to `predict`: texts, pairs, lists of words, or the rows of a table."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from lockstep.errors import InputError, suggest
from lockstep.predict.answering import Query
from lockstep.readers import records
from lockstep.readers.cells import as_candidates, as_text, as_texts
from lockstep.readers.columns import is_lone_input, matching, position
from lockstep.readers.passages import as_plain, titled
from lockstep.readers.rows import Field, OwnShape, Row, Shape, Words
from lockstep.readers.words import as_words, split_at_spaces
from lockstep.tasks.base import Task

Input = str | Sequence[str] | Mapping[Any, Any]


class Misfit(InputError):
    """An input has the wrong form for one task, and may have the right one for another."""


def listed(inputs: Any) -> list[Any]:
    """One item per input. A DataFrame or a `datasets.Dataset` gives its rows as dicts, and a lone text is one input."""
    if isinstance(inputs, str):
        return [inputs]
    if (hasattr(inputs, "notna") and hasattr(inputs, "columns")) or hasattr(inputs, "features"):
        return list(records(inputs, "inputs"))
    if isinstance(inputs, Mapping) or not isinstance(inputs, Iterable):
        raise InputError(f"inputs is a {type(inputs).__name__}. Give a list with an item per input, or a DataFrame.")
    if hasattr(inputs, "notna"):  # a pandas Series marks an empty cell in several ways
        inputs = [cell if is_given else None for cell, is_given in zip(inputs, inputs.notna(), strict=True)]
    return list(inputs)


def chosen_tasks(tasks: Mapping[str, Task], names: Iterable[str] | str | None) -> dict[str, Task]:
    """The tasks with these `names`, or all for None."""
    if names is None:
        names = tasks
    wanted = [names] if isinstance(names, str) else list(names)
    for name in wanted:
        if name not in tasks:
            raise InputError(f"The model has no task {name!r:.80}. {suggest(name, tasks)}")
    if not wanted:
        raise InputError("tasks is empty. Name some, or leave it out to use all that fit.")
    return {name: tasks[name] for name in wanted}


def in_role(tasks: Mapping[str, Task], role: str | None) -> dict[str, Task]:
    """`tasks`, with those that embed set to read their inputs as "query", which is the default, or as "passage"."""
    if role is None:
        return dict(tasks)
    if role not in ("query", "passage"):
        raise InputError(f"role is {role!r:.60}, and must be query or passage.")
    changed = {name: task.in_role(role) for name, task in tasks.items()}
    if not any(changed.values()):
        raise InputError(f"role is for embedding tasks, and there is none among {', '.join(tasks)}.")
    return {name: changed[name] or task for name, task in tasks.items()}


def queries_of(tasks: Mapping[str, Task], inputs: Sequence[Any], every_task: bool) -> list[Query]:
    """Each input as a row for each task. With `every_task` all must fit it, and otherwise at least one."""
    fields = {name: task.input_fields(task.spec) for name, task in tasks.items()}
    has_pairs = any(len(each) == 2 and not _has_own_shape(each) for each in fields.values())
    queries = []
    for line, given in enumerate(inputs, 1):
        query, misfits = {}, []
        for name, task in tasks.items():
            try:
                if isinstance(given, Mapping):
                    values = _cells(given, fields[name], task)
                else:
                    values = _texts(given, fields[name], name, every_task or _are_words(given, has_pairs))
                query[name] = Row((*values, None), "input", line)
            except Misfit as misfit:
                misfits.append(str(misfit))
            except UnicodeError:
                raise InputError(f"Input {line} is not valid Unicode text.") from None
            except ValueError as error:
                raise InputError(f"Input {line}: {error}") from None
        if misfits and (every_task or not query):
            raise InputError(f"Input {line}{'' if every_task else ' fits no task'}: {misfits[0]}")
        queries.append(query)
    return queries


def _has_own_shape(fields: list[Field]) -> bool:
    return any(isinstance(field.shape, OwnShape) for field in fields)


def _are_words(given: Any, has_pairs: bool) -> bool:
    """Where no task is named, two texts are a pair if any task takes one, and texts with spaces are no words."""
    if not isinstance(given, list | tuple):
        return True
    return not (has_pairs and len(given) == 2) and all(len(str(part).split()) < 2 for part in given)


def _texts(given: Any, fields: list[Field], task: str, may_be_words: bool) -> list[Any]:
    given = _missing_as_empty(given)
    parts = list(map(_missing_as_empty, given)) if isinstance(given, list | tuple) else [given]
    takes_words = fields[0].shape is Shape.WORDS
    if any(field.shape is Shape.CANDIDATES for field in fields):
        return _query_and_candidates(parts, given, task)
    if _has_own_shape(fields):
        return _one_for_each_field(parts if len(fields) > 1 else [given], given, fields, task)
    if all(isinstance(part, str) for part in parts):
        "".join(parts).encode()  # half of a surrogate pair raises here, and not in the tokenizer
        if takes_words and may_be_words:
            if isinstance(given, str):
                return [split_at_spaces(given)]
            return [given if isinstance(given, Words) else parts]
        if len(parts) == len(fields) and not takes_words:
            return parts
    wanted = {1: "one text", 2: "a pair of texts"}.get(len(fields), f"{len(fields)} texts")
    if takes_words:
        wanted += " or a list of words"
    raise Misfit(f"the task {task!r} takes {wanted} per input, and got {given!r:.80}.")


def _missing_as_empty(given: Any) -> Any:
    """None and NaN are how JSON and pandas leave out a text."""
    return "" if given is None or (isinstance(given, float) and math.isnan(given)) else given


def _query_and_candidates(parts: list[Any], given: Any, task: str) -> list[Any]:
    """The candidates follow the query, either in one list or one by one."""
    candidates = parts[1] if len(parts) == 2 and isinstance(parts[1], list | tuple) else parts[1:]
    candidates = [as_plain(each) if isinstance(each, dict) else each for each in candidates]
    if not (candidates and all(isinstance(part, str) for part in (parts[0], *candidates))):
        raise Misfit(f"the task {task!r} takes a query and its candidates per input, and got {given!r:.80}.")
    return [as_text(parts[0]), list(map(as_text, candidates))]


def _one_for_each_field(parts: list[Any], given: Any, fields: list[Field], task: str) -> list[Any]:
    if len(parts) == len(fields):
        try:
            return _values(parts, fields, {})
        except ValueError:
            if not _holds_only_texts(parts):  # those may be meant for another task
                raise
    wanted = " and ".join(f"its {field.key.removeprefix('options.')}" for field in fields)
    raise Misfit(f"the task {task!r} takes {wanted} per input, and got {given!r:.80}.")


def _holds_only_texts(given: Any) -> bool:
    return all(map(_holds_only_texts, given)) if isinstance(given, list | tuple) else isinstance(given, str)


def _cells(record: Mapping[Any, Any], fields: list[Field], task: Task) -> list[Any]:
    names, cells = list(record), [each.tolist() if hasattr(each, "tolist") else each for each in record.values()]
    only_column = len(names) == 1 and is_lone_input(fields) and isinstance(fields[0].column, int)
    try:
        found = [cells[0 if only_column else position(field, names, f"for the task {task.name!r}")] for field in fields]
    except InputError as error:
        raise Misfit(str(error)) from None
    is_grouped = task.spec.group is not None and matching(Field("group", Shape.GROUP, task.spec.group), names)
    if is_grouped and fields[0].shape is Shape.WORDS and len(str(found[0]).split()) < 2 and isinstance(found[0], str):
        raise ValueError(
            f"the task {task.name!r} needs whole sentences, and this row is one word of one. "
            f"Give frame.groupby({task.spec.group!r}, sort=False)[{fields[0].column or 'word'!r}].agg(list)."
        )
    return _values(found, fields, record)


def _values(cells: list[Any], fields: list[Field], record: Mapping[Any, Any]) -> list[Any]:
    values: list[Any] = []
    for cell, field in zip(cells, fields, strict=True):
        values.append(_value(cell, field, record, values))
    return values


def _value(cell: Any, field: Field, record: Mapping[Any, Any], before: list[Any]) -> Any:
    if isinstance(field.shape, OwnShape):
        return field.shape.value(cell, before, [])
    if field.titled:
        return titled(record.get("title"), cell)
    readers: dict[Shape, Any] = {Shape.WORDS: as_words, Shape.CANDIDATES: as_candidates, Shape.TEXTS: as_texts}
    return readers.get(field.shape, as_text)(as_plain(cell) if field.passages else cell)


def kept_cells(inputs: Sequence[Any], keep: Sequence[Any]) -> list[dict[Any, Any]]:
    """The columns `keep` of each input."""
    kept = []
    for line, given in enumerate(inputs, 1):
        if keep and not isinstance(given, Mapping):
            raise InputError(f"keep copies columns, and input {line} has none. Give a DataFrame or a list of dicts.")
        for column in keep:
            if column not in given:
                raise InputError(f"keep: input {line} has no column {column!r}. {suggest(column, given)}")
        kept.append({column: given[column] for column in keep})
    return kept


def check_keep(keep: Iterable[Any], taken: Iterable[str]) -> None:
    """Refuse a kept column whose name the output uses for something else."""
    if clashes := set(map(str, keep)) & set(taken):
        raise InputError(f"keep: the output has a {min(clashes)!r} of its own. Rename that column in the input.")
