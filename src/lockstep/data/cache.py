"""The cache of documents, surveys and tokens. Each entry is built once per file system, under a lock."""

import hashlib
import logging
import time
import zlib
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from filelock import FileLock

from lockstep.data.code_hash import code_of, lockstep_code
from lockstep.data.doc_set import DocSet, DocTable, screened, write_table
from lockstep.data.surveying import take_survey
from lockstep.distributed.allocator import collecting_only_new_objects
from lockstep.doc import Doc
from lockstep.errors import InputError
from lockstep.files import read_json, replacing, write_json, write_text
from lockstep.readers.suggestions import is_approved
from lockstep.tasks.base import Task, examples_of
from lockstep.tasks.batch import Example
from lockstep.tasks.labels import Survey, label_counts

log = logging.getLogger(__name__)

SCHEMA = pa.schema(
    {
        "ids": pa.list_(pa.int32()),
        "types": pa.list_(pa.int8()),
        "lengths": pa.list_(pa.int32()),
        "windows_per_text": pa.list_(pa.int32()),
        "picks": pa.list_(pa.int32()),
        "offsets": pa.list_(pa.int32()),
        "target": pa.list_(pa.float64()),
        "weight": pa.float64(),
        "truncated": pa.bool_(),
    }
)
CHUNK_ROWS, CHUNK_CHARS = 1024, 1_000_000  # tokenised at a time
OPEN_CHUNKS = 512
SILENT_S, LINE_EVERY_S = 2, 20  # only work that takes longer shows its progress
TABLES = "tables"  # the subfolder for data that was given in memory


class TokenFile:
    """Random access to cached examples. Only each one's token count and weight are held in memory."""

    def __init__(self, path: Path, docs: DocSet) -> None:
        self.path, self.docs = path, docs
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
        return Example(**values, doc=self.docs[index])


def _cells(column: pa.Array) -> Callable[[int], Any]:
    if not pa.types.is_list(column.type):
        return lambda row: column[row].as_py()
    edges, values = column.offsets.to_numpy(), column.values.to_numpy()
    return lambda row: values[edges[row] : edges[row + 1]].tolist()


class Cache:
    """Each entry in `folder` is named by a hash of all that decides its content."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        _remove_partial_files(folder)

    def with_table(self, docs: DocSet) -> DocSet:
        """`docs`, with their source parsed into a table."""
        source, reader = docs.source, docs.reader
        files = [str(source)] if source.dataset else [str(file) for file in source.files]
        key = (docs.fingerprint, reader.key, code_of(type(reader)), list(map(is_approved, files)))
        rows = chain.from_iterable(_with_progress(chunks(screened(reader, source)), f"Reading {source}"))
        path = self.entry(key, ".docs", lambda path: write_table(path, rows, files))
        return replace(docs, table=DocTable(path, files))

    def survey(self, docs: DocSet, kind: type[Task], limit: int | None = None) -> Survey:
        key = (_content(docs), docs.source.files, kind.__qualname__, code_of(kind), limit)
        return Survey(**self.plain(key, lambda: vars(take_survey(docs, kind, limit))))

    def plain(self, key: tuple[Any, ...], compute: Callable[[], Any]) -> Any:
        """What `compute` returns, as JSON gives it back."""
        return read_json(self.entry(key, ".json", lambda path: write_json(path, {"value": compute()})))["value"]

    def labelled(self, docs: DocSet) -> np.ndarray:
        """For each selected row, whether it has a label."""

        def build(path: Path) -> None:
            with replacing(path) as partial:
                np.fromiter((doc.meta.labelled for doc in docs.with_unlabelled()), bool).tofile(partial)

        return np.fromfile(self.entry((_content(docs), "labelled"), ".mask", build), bool)

    def tokens(self, docs: DocSet, task: Task, as_input: Callable[[Doc], Doc] | None = None) -> TokenFile:
        """The examples of a set that has a table. `as_input` may change each document before it is encoded."""
        key = (_content(docs), _encoding(task), as_input and as_input.__qualname__)
        inputs = map(as_input, docs) if as_input else docs
        return TokenFile(self.entry(key, ".arrow", lambda path: _build(path, inputs, task, docs)), docs)

    def entry(self, key: tuple[Any, ...], suffix: str, build: Callable[[Path], None]) -> Path:
        """The entry's path. It is built if it is missing, or if it does not match the checksum that is written last."""
        path = self.folder / (hashlib.sha256(repr((key, lockstep_code())).encode()).hexdigest()[:32] + suffix)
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


def _content(docs: DocSet) -> tuple[str, str]:
    return docs.key, code_of(type(docs.reader))


def _encoding(task: Task) -> tuple[Any, ...]:
    """All that decides what a task's `encode` makes of a document."""
    decided, statistics = task.decided, task.survey.statistics | {"first_seen": None}
    weighting = task.spec.class_weights and (task.spec.class_weights, label_counts(task, weighted=True).tolist())
    settings = (task.tokenizer.fingerprint, task.max_length, decided.truncate, decided.options, decided.of_kind)
    return type(task).__qualname__, code_of(type(task)), settings, task.labels, weighting, sorted(statistics.items())


def _remove_partial_files(folder: Path) -> None:
    """Delete what killed jobs were writing. A live job holds its entry's lock, so its files stay."""
    pattern = f".{'[0-9a-f]' * 32}.*.partial"
    with suppress(OSError):
        for file in (*folder.glob(pattern), *folder.glob(f"{TABLES}/{pattern}")):
            with suppress(OSError), FileLock(file.with_name(f"{file.name.split('.')[1]}.lock"), timeout=0):
                file.unlink()


def _checksum(path: Path) -> str:
    checksum = 0
    for part in [path, path.with_suffix(".npz")] if path.suffix in (".arrow", ".docs") else [path]:
        with part.open("rb") as file:
            while block := file.read(2**20):
                checksum = zlib.crc32(block, checksum)
    return f"{checksum:08x}"


def _is_whole(path: Path) -> bool:
    try:
        return path.with_suffix(".crc").read_bytes() == _checksum(path).encode()
    except OSError:
        return False


def chunks(docs: Iterable[Doc]) -> Iterator[list[Doc]]:
    chunk: list[Doc] = []
    chars = 0
    for doc in docs:
        chunk.append(doc)
        chars += sum(map(len, doc.texts))
        if doc.candidates:
            chars += sum(len(candidate.text) for candidate in doc.candidates)
        if len(chunk) == CHUNK_ROWS or chars >= CHUNK_CHARS:
            yield chunk
            chunk, chars = [], 0
    if chunk:
        yield chunk


def _with_progress(work: Iterable[list[Doc]], doing: str, total: int | None = None) -> Iterator[list[Doc]]:
    done, next_line = 0, time.monotonic() + SILENT_S
    for chunk in work:
        yield chunk
        done += len(chunk)
        if time.monotonic() >= next_line:
            log.info(f"{doing}: {done:,}{f' of {total:,}' if total else ''} rows")
            next_line = time.monotonic() + LINE_EVERY_S


@collecting_only_new_objects()
def _build(path: Path, inputs: Iterable[Doc], task: Task, docs: DocSet) -> None:
    tokens, weights, starts, truncated = [], [], [0], 0
    with replacing(path) as partial, pa.ipc.new_file(str(partial), SCHEMA) as writer:
        for chunk in _with_progress(chunks(inputs), f"Tokenising {docs.source} for {task.name}", len(docs.rows)):
            examples = examples_of(task, chunk)
            columns = {name: [getattr(example, name) for example in examples] for name in SCHEMA.names}
            writer.write_batch(pa.record_batch(columns, schema=SCHEMA))
            tokens.append(np.array([len(ids) for ids in columns["ids"]], dtype=np.int32))
            weights.append(np.array(columns["weight"], dtype=np.float64))
            starts.append(starts[-1] + len(chunk))
            truncated += sum(columns["truncated"])
        with replacing(path.with_suffix(".npz")) as sizes, sizes.open("wb") as file:
            joined: dict[str, Any] = {"tokens": np.concatenate(tokens), "weights": np.concatenate(weights)}
            np.savez(file, starts=starts, truncated=truncated, **joined)
