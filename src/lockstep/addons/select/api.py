"""`lockstep.select`: the command as a function."""

import json
import tempfile
from pathlib import Path
from typing import Any

from lockstep.addons.predict.writers import write_output
from lockstep.addons.select.command import select_settings, selected
from lockstep.config.arguments import Arguments, quoted
from lockstep.data.in_memory import as_file
from lockstep.distributed.launch import joined, layout_of
from lockstep.errors import InputError
from lockstep.settings import flattened
from lockstep.terminal import quiet_libraries, set_up_messages


def select(input: Any, rows: int, **keys: Any) -> list[dict[str, Any]]:
    """Choose the rows that are most worth labelling, as `lockstep select` does. It runs in this process.

    Args:
        input: A file, a DataFrame, a `datasets.Dataset`, or a list of dicts or of texts.
        rows: How many to choose.
        keys: The command's other keys, such as `run_dir`, `random`, `text`, `model`, `output` and `format`. `exclude`
            is a list, whose items may be of any form that `input` takes.

    Returns:
        Each chosen row's columns. With `run_dir`, they include the model's `prediction`.
    """
    set_up_messages(0)
    quiet_libraries()
    with tempfile.TemporaryDirectory() as scratch:
        exclude = keys.pop("exclude", [])
        is_list_of_sets = isinstance(exclude, list | tuple) and not any(isinstance(each, dict) for each in exclude)
        files = [_file(each, "exclude", Path(scratch)) for each in (exclude if is_list_of_sets else [exclude])]
        keys = {"trainer.devices": 1} | flattened(keys) | {"input": _file(input, "input", Path(scratch))}
        words = [f"{key}={_as_value(value)}" for key, value in (keys | {"rows": rows, "exclude": files}).items()]
        settings = select_settings(Arguments(tuple(words), command="select"))
        if (layout := layout_of(settings)).world_size > 1:
            raise InputError("trainer.devices: lockstep.select uses one device. For several, run `lockstep select`.")
        with joined(settings, layout) as layout:
            chosen, tasks = selected(settings, layout)
        if settings.output:
            write_output(chosen, settings.output, tasks, settings.format, len(tasks) > 1)
        write_output(chosen, listed := Path(scratch, "rows.json"), tasks, None, len(tasks) > 1)
        return json.loads(listed.read_bytes())


def _file(source: Any, key: str, folder: Path) -> str:
    if isinstance(source, list | tuple) or getattr(source, "ndim", None) == 1:
        source = [row if isinstance(row, dict) else {"text": row} for row in source]
    if not isinstance(file := as_file(source, key, folder), str):
        raise InputError(f"{key} is {source!r:.60}. Give a file, a DataFrame, a Dataset, or a list of dicts or texts.")
    return file


def _as_value(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_as_value, value))}]"
    return json.dumps(value) if value is None or isinstance(value, int | float) else quoted(value)
