"""The table of a set's scored rows, `predictions/<split>/<set>.parquet`. The docs list its columns."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from lockstep.addons.tables.writing import ROWS_AT_ONCE, Record, SpooledTable, write_parquet
from lockstep.files import replacing

PREDICTIONS = "predictions"  # the tables' folder in a run's
ANSWER = ("prediction", "score", "confidence")  # what the table keeps of a decoded result
OWN_COLUMNS = ("row", "file", "line", "truth", *ANSWER, "loss", "wrong", "statistics", "explanation", "fold")


def slice_column(name: int | str) -> str:
    """The table's column for one of a task's `slices`."""
    return f"slices.{name}" if name in OWN_COLUMNS else str(name)


class Table:
    """A set's table in `folder`. It is read some rows at a time."""

    def __init__(self, folder: Path, split: str, name: str) -> None:
        self.name = name
        task, _, own_name = name.partition("/")
        file = re.sub(r"[/\\%\0]", lambda found: f"%{ord(found[0]):02X}", own_name)  # a set's name is any text
        self.path = folder / split / task / f"{file}.parquet" if own_name else folder / split / f"{task}.parquet"

    def __len__(self) -> int:
        return pq.read_metadata(self.path).num_rows

    @property
    def columns(self) -> list[str]:
        return pq.read_schema(self.path).names

    def chunks(self, column: str) -> Iterator[list[Any]]:
        with pq.ParquetFile(self.path) as file:
            for chunk in file.iter_batches(ROWS_AT_ONCE, columns=[column]):
                yield chunk.column(column).to_pylist()

    def cells(self, column: str) -> Iterator[Any]:
        return chain.from_iterable(self.chunks(column))

    def rows(self, *columns: str) -> Iterator[Record]:
        """With the named columns, or else all."""
        with pq.ParquetFile(self.path) as file:
            for chunk in file.iter_batches(ROWS_AT_ONCE, columns=columns or None):
                yield from chunk.to_pylist(maps_as_pydicts="strict")

    def explained_rows(self) -> Iterator[Record]:
        """Each row's place, `loss` and `wrong`, and the content of its `explanation`."""
        for row in self.rows("row", "file", "line", "loss", "wrong", "explanation"):
            yield json.loads(row.pop("explanation")) | row

    def write(self, rows: SpooledTable) -> None:
        with replacing(self.path) as partial:
            write_parquet(rows, partial)
