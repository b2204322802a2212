"""Parquet, a batch of the wanted columns at a time."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from lockstep.errors import InputError
from lockstep.readers.columns import Cells, position
from lockstep.readers.options import ReadOptions
from lockstep.readers.rows import Field


def read_parquet(path: Path, fields: Sequence[Field], options: ReadOptions) -> Iterator[Cells]:
    try:
        # Without a buffer size, a whole row group is read at once, and some files have only one.
        with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            names = file.schema_arrow.names
            wanted = [names[position(field, names, str(path))] for field in fields]
            batches = file.iter_batches(1024, columns=list(dict.fromkeys(wanted)), use_threads=False)
            rows = (row for batch in batches for row in zip(*(batch[n].to_pylist() for n in wanted), strict=True))
            for number, row in enumerate(rows, 1):
                if any(cell is not None and cell != "" for cell in row):
                    yield number, row
    except (pa.ArrowException, OSError, UnicodeError, KeyError) as error:
        raise InputError(f"{path} cannot be read as Parquet: {str(error).splitlines()[0][:200]}") from None
