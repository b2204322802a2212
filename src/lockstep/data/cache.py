"""The token cache: memory-mapped Arrow files, each built once per file system under a lock."""

import hashlib
import inspect
import logging
import zlib
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from filelock import FileLock

from lockstep.data.selection import Selection
from lockstep.errors import InputError
from lockstep.files import read_json, replacing, write_json, write_text
from lockstep.readers.rows import Row
from lockstep.tasks.base import Survey, Task
from lockstep.tasks.batch import Example

log = logging.getLogger(__name__)

SCHEMA = pa.schema(
    {
        "ids": pa.list_(pa.int32()),
        "types": pa.list_(pa.int8()),
        "lengths": pa.list_(pa.int32()),
        "windows_per_text": pa.list_(pa.int32()),
        "picks": pa.list_(pa.int32()),
        "target": pa.list_(pa.float64()),
        "weight": pa.float64(),
        "row_weight": pa.float64(),
        "truncated": pa.bool_(),
        "note": pa.string(),
        "file": pa.int32(),  # a place in the source's list of files, so that the files may move
        "line": pa.int64(),
    }
)
CHUNK_ROWS, CHUNK_CHARS = 1024, 1_000_000  # tokenised at a time
OPEN_CHUNKS = 512
TABLES = "tables"  # the subfolder for data that was given in memory


class TokenFile:
    """Random access to cached examples. Only each one's token count and weight are held in memory."""

    def __init__(self, path: Path, files: list[str]) -> None:
        self.path, self.files = path, files
        with np.load(path.with_suffix(".npz")) as sizes:
            self.tokens, self.weights = sizes["tokens"], sizes["weights"]
            self.truncated, self._starts = int(sizes["truncated"]), sizes["starts"].tolist()

    @cached_property
    def _columns(self) -> Callable[[int], dict[str, Callable[[int], Any]]]:
        """Each chunk's cells by column and row. Opening a chunk costs more than reading a row, so some stay open."""
        reader = pa.ipc.open_file(pa.memory_map(str(self.path)))
        return lru_cache(OPEN_CHUNKS)(
            lambda chunk: dict(zip(SCHEMA.names, map(_cells, reader.get_batch(chunk).columns), strict=True))
        )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_columns"}

    def __getitem__(self, index: int) -> Example:
        chunk = bisect_right(self._starts, index) - 1
        values = {name: cell(index - self._starts[chunk]) for name, cell in self._columns(chunk).items()}
        return Example(**values | {"file": self.files[values["file"]]})


def _cells(column: pa.Array) -> Callable[[int], Any]:
    if not pa.types.is_list(column.type):
        return lambda row: column[row].as_py()
    edges, values = column.offsets.to_numpy(), column.values.to_numpy()
    return lambda row: values[edges[row] : edges[row + 1]].tolist()


class Cache:
    """Surveys and tokenised rows in `folder`, each under a hash of all that decides its content."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        _remove_partial_files(folder)

    def survey(self, rows: Selection, kind: type[Task], limit: int | None = None) -> Survey:
        key = (rows.key, rows.source.files, code_of(kind), limit)
        path = self.entry(key, ".json", lambda path: write_json(path, asdict(rows.survey(kind, limit))))
        return Survey(**read_json(path))

    def plain(self, key: tuple[Any, ...], compute: Callable[[], Any]) -> Any:
        """What `compute` returns, as JSON gives it back."""
        return read_json(self.entry(key, ".json", lambda path: write_json(path, {"value": compute()})))["value"]

    def labelled(self, rows: Selection) -> np.ndarray:
        """For each row, whether it has a label."""

        def build(path: Path) -> None:
            with replacing(path) as partial:
                np.fromiter((row.values[-1] is not None for row in rows.with_unlabelled()), bool).tofile(partial)

        return np.fromfile(self.entry((rows.key, "labelled", code_of(Task)), ".mask", build), bool)

    def tokens(self, rows: Selection, task: Task) -> TokenFile:
        files = [str(rows.source)] if rows.source.dataset else [str(file) for file in rows.source.files]
        key = (rows.key, _encoding(task))
        return TokenFile(self.entry(key, ".arrow", lambda path: _build(path, rows, task, files)), files)

    def entry(self, key: tuple[Any, ...], suffix: str, build: Callable[[Path], None]) -> Path:
        """The entry's path. It is built if it is missing, or if it does not match the checksum that is written last."""
        path = self.folder / (hashlib.sha256(repr(key).encode()).hexdigest()[:32] + suffix)
        if not _is_whole(path):
            try:
                with FileLock(path.with_suffix(".lock")):
                    if not _is_whole(path):
                        if path.with_suffix(".crc").exists():
                            log.warning(f"the cache entry {path} is damaged, and is built again.")
                        build(path)
                        write_text(path.with_suffix(".crc"), _checksum(path))
            except OSError as error:
                raise InputError(f"data.cache_dir: cannot use {self.folder}: {error.strerror}.") from None
        return path


def _encoding(task: Task) -> tuple[Any, ...]:
    """All that decides what a task's `encode` makes of a row."""
    weighting = task.spec.class_weights and (task.spec.class_weights, task.label_counts(weighted=True).tolist())
    settings = (task.tokenizer.fingerprint, task.max_length, task.truncation, task.labels, task.options, weighting)
    host = task.host and _encoding(task.host)
    return type(task).__qualname__, code_of(type(task)), settings, sorted(task.survey.traits.items()), host


def _remove_partial_files(folder: Path) -> None:
    """Delete what killed jobs were writing. A live job holds its entry's lock, so its files stay."""
    pattern = f".{'[0-9a-f]' * 32}.*.partial"
    with suppress(OSError):
        for file in (*folder.glob(pattern), *folder.glob(f"{TABLES}/{pattern}")):
            with suppress(OSError), FileLock(file.with_name(f"{file.name.split('.')[1]}.lock"), timeout=0):
                file.unlink()


def _checksum(path: Path) -> str:
    checksum = 0
    for part in [path, path.with_suffix(".npz")] if path.suffix == ".arrow" else [path]:
        with part.open("rb") as file:
            while block := file.read(2**20):
                checksum = zlib.crc32(block, checksum)
    return f"{checksum:08x}"


def _is_whole(path: Path) -> bool:
    try:
        return path.with_suffix(".crc").read_bytes() == _checksum(path).encode()
    except OSError:
        return False


@cache
def code_of(kind: type) -> str:
    """A hash of the code that reads and encodes, so that editing it rebuilds the cache."""
    package = Path(__file__).parents[1]
    files = {file for folder in ("readers", "tasks", "data") for file in (package / folder).rglob("*.py")}
    files |= {Path(inspect.getfile(base)) for base in kind.__mro__ if issubclass(base, Task)}
    return hashlib.sha256(b"".join(sorted(file.read_bytes() for file in files))).hexdigest()


def chunks(rows: Iterable[Row]) -> Iterator[list[Row]]:
    chunk: list[Row] = []
    chars = 0
    for row in rows:
        chunk.append(row)
        chars += sum(len(value) for value in row.values if isinstance(value, str | list))
        chars += sum(map(len, row.unjudged))
        if len(chunk) == CHUNK_ROWS or chars >= CHUNK_CHARS:
            yield chunk
            chunk, chars = [], 0
    if chunk:
        yield chunk


def _build(path: Path, rows: Selection, task: Task, files: list[str]) -> None:
    log.info("Tokenising %s for %s", rows.source, task.name)
    places = {file: place for place, file in enumerate(files)}
    tokens, weights, starts, truncated = [], [], [0], 0
    with replacing(path) as partial, pa.ipc.new_file(str(partial), SCHEMA) as writer:
        for chunk in chunks(rows):
            examples = task.encode(chunk)
            columns = {name: [getattr(example, name) for example in examples] for name in SCHEMA.names}
            columns |= {"file": [places.get(row.file, 0) for row in chunk], "line": [row.line for row in chunk]}
            writer.write_batch(pa.record_batch(columns, schema=SCHEMA))
            tokens.append(np.array([len(ids) for ids in columns["ids"]], dtype=np.int32))
            weights.append(np.array(columns["weight"], dtype=np.float64))
            starts.append(starts[-1] + len(chunk))
            truncated += sum(columns["truncated"])
        with replacing(path.with_suffix(".npz")) as sizes, sizes.open("wb") as file:
            joined: dict[str, Any] = {"tokens": np.concatenate(tokens), "weights": np.concatenate(weights)}
            np.savez(file, starts=starts, truncated=truncated, **joined)
