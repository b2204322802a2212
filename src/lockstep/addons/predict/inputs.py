"""What a caller gives to `predict`: texts, pairs, lists of words, or the rows of a table."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

from lockstep.addons.predict.answering import Query
from lockstep.data.in_memory import records
from lockstep.doc import Doc
from lockstep.errors import InputError, suggest
from lockstep.readers.base import DocReader, Misfit
from lockstep.tasks.base import Task

Input = str | Sequence[str] | Mapping[Any, Any]


@runtime_checkable
class HasRoles(Protocol):
    """A kind that takes `role`."""

    def in_role(self, role: str) -> Task:
        """This task, set to read its inputs as "query" or as "passage"."""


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


def chosen_tasks(tasks: Mapping[str, Task], names: Iterable[str] | str | None, role: str | None) -> dict[str, Task]:
    """The tasks with these `names`, or all for None. With a `role`, those that embed read their inputs in it."""
    if names is None:
        names = tasks
    wanted = [names] if isinstance(names, str) else list(names)
    for name in wanted:
        if name not in tasks:
            raise InputError(f"The model has no task {name!r:.80}. {suggest(name, tasks)}")
    if not wanted:
        raise InputError("tasks is empty. Name some, or leave it out to use all that fit.")
    chosen = {name: tasks[name] for name in wanted}
    if role is None:
        return chosen
    if role not in ("query", "passage"):
        raise InputError(f"role is {role!r:.60}, and must be query or passage.")
    in_role = {name: task.in_role(role) for name, task in chosen.items() if isinstance(task, HasRoles)}
    if not in_role:
        raise InputError(f"role is for embedding tasks, and there is none among {', '.join(chosen)}.")
    return chosen | in_role


def queries_of(tasks: Mapping[str, Task], inputs: Sequence[Any], every_task: bool) -> list[Query]:
    """Each input as a document for each task. With `every_task` all must fit it, and otherwise at least one."""
    readers = {name: task.reader(task.spec).for_prediction() for name, task in tasks.items()}
    has_pairs = any([each.key for each in reader.input_columns()] == ["text"] * 2 for reader in readers.values())
    queries = []
    for line, given in enumerate(inputs, 1):
        query, misfits = {}, []
        for name, reader in readers.items():
            try:
                query[name] = doc = _doc(given, reader, name, every_task or _may_be_words(given, has_pairs))
                doc.meta.file, doc.meta.line = "input", line
            except Misfit as misfit:
                misfits.append(str(misfit))
            except ValueError as error:
                if isinstance(error.__cause__ or error, UnicodeError):
                    raise InputError(f"Input {line} is not valid Unicode text.") from None
                raise InputError(f"Input {line}: {error}") from None
        if misfits and (every_task or not query):
            raise InputError(f"Input {line}{'' if every_task else ' fits no task'}: {misfits[0]}")
        queries.append(query)
    return queries


def _may_be_words(given: Any, has_pairs: bool) -> bool:
    """Where no task is named, two texts are a pair if any task takes one, and texts with spaces are no words."""
    if not isinstance(given, list | tuple):
        return True
    return not (has_pairs and len(given) == 2) and all(len(str(part).split()) < 2 for part in given)


def _doc(given: Any, reader: DocReader, task: str, may_be_words: bool) -> Doc:
    if isinstance(given, Mapping):
        return reader.from_mapping(given, f"for the task {task!r}")
    given = _missing_as_empty(given)
    parts = list(map(_missing_as_empty, given)) if isinstance(given, list | tuple) else [given]
    try:
        doc = reader.from_parts(parts if may_be_words or not reader.reads_words else [given], given)
    except Misfit as wanted:
        raise Misfit(f"the task {task!r} takes {wanted} per input, and got {given!r:.80}.") from None
    for text in (*doc.texts, *(candidate.text for candidate in doc.candidates or ())):
        text.encode()  # half of a surrogate pair raises here, and not in the tokenizer
    return doc


def _missing_as_empty(given: Any) -> Any:
    """None and NaN are how JSON and pandas leave out a text."""
    return "" if given is None or (isinstance(given, float) and math.isnan(given)) else given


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
