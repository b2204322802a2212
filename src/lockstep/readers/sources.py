"""Where a task's rows come from, how they are to be parsed, and how to tell that they have changed."""

import glob
import hashlib
import io
import os
import pkgutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lockstep import registry
from lockstep.errors import InputError, suggest
from lockstep.readers import hub

SAMPLE_BYTES = 16 * 2**20
_NOT_DATA = ("readme", "license", "licence", "thumbs", "desktop")
# The format for each ending of a file's name. The `format` key takes these too.
# Some need an add-on's parser. They are known here so that such a file is never misread as text.
_SUFFIXES = {name: name for name in ("csv", "tsv", "jsonl", "json", "parquet", "conll", "conllu")}
_SUFFIXES |= {"tab": "tsv", "ndjson": "jsonl", "pq": "parquet", "iob": "conll", "iob2": "conll", "bio": "conll"}
_SUFFIXES |= {"xlsx": "excel", "xlsm": "excel", "xls": "excel", "ods": "excel", "ann": "brat"}
_FORMATS = _SUFFIXES | {name: name for name in ("excel", "text", "fasttext", "folder")}
_FORMATS |= {"squad": "json", "txt": "text"} | {name: name for name in registry.entries("formats")}
COMPRESSIONS = {
    ".gz": "gzip",
    ".bz2": "bz2",
    ".xz": "xz",
    ".lzma": "lzma",
    ".zip": "zip",
    ".zst": "zstd",
    ".lz4": "lz4",
}
_QUOTING = {
    **dict.fromkeys(("csv", "true", "minimal", "all", "nonnumeric", "0", "1", "2"), "csv"),
    **dict.fromkeys(("none", "false", "3"), "none"),
}
_DELIMITERS = {"\\t": "\t", "tab": "\t", "comma": ",", "semicolon": ";", "pipe": "|", "space": " "}


@dataclass(frozen=True)
class ReadOptions:
    """The task keys that steer a parser. None means "work it out from the file". Each value has one spelling."""

    format: str | None = None
    delimiter: str | None = None
    quoting: str | bool | int | None = None
    encoding: str | None = None
    header: bool | None = None
    group: str | int | None = None
    skip_rows: int = 0
    # For prediction, whose output must line up with its input. No task key sets it.
    keep_blank_rows: bool = False

    def __post_init__(self) -> None:
        for key, spellings in (("format", _FORMATS), ("quoting", _QUOTING)):
            if (given := getattr(self, key)) is not None:
                name = str(given).lower().removeprefix("csv.").removeprefix("quote_").lstrip(".")
                if name not in spellings:
                    known = sorted(set(spellings.values()))
                    raise InputError(f"`{key}` cannot be {given!r}. {suggest(name, known)}")
                object.__setattr__(self, key, spellings[name])
        if self.delimiter is not None:
            if not self.delimiter or set(self.delimiter) & set('"\r\n'):
                raise InputError(f"`delimiter` cannot be {self.delimiter!r}.")
            object.__setattr__(self, "delimiter", _DELIMITERS.get(self.delimiter, self.delimiter))
            if len(self.delimiter) > 1 and self.quoting == "csv":
                raise InputError("`quoting: csv` needs a `delimiter` of one character.")
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding or "utf-8")
        except LookupError:
            raise InputError(f"`encoding` cannot be {self.encoding!r}. Try cp1252 or utf-16.") from None


def format_by_name(path: Path) -> str | None:
    """None where the name does not tell, as with `.txt`, which people use for everything."""
    name = path.stem if path.suffix.lower() in COMPRESSIONS else path.name
    return _SUFFIXES.get(Path(name).suffix[1:].lower())


_DETECT = ReadOptions()


@dataclass(frozen=True)
class Source:
    """Files in reading order, or a hub data set. Make one with `locate`."""

    name: str
    options: ReadOptions
    files: tuple[Path, ...] = ()
    classes: tuple[str | None, ...] = ()  # per file: its class folder, or None if it is a file of rows
    dataset: hub.HubSet | None = None
    lookups: "tuple[Source | None, ...]" = ()  # further sources, in which a reader looks up what the rows refer to

    def __str__(self) -> str:
        return self.name

    def fingerprint(self, sampled: bool = False) -> str:
        """A hash of the contents and the options. `sampled` looks only at the ends of each file."""
        return self._hash(sampled, self.dataset.content if self.dataset and self.dataset.commit else None)

    def commit_fingerprint(self) -> str | None:
        """For a data set on the hub, a fingerprint that follows its commit. Some saved models hold this one."""
        return self._hash(False, self.dataset.commit) if self.dataset and self.dataset.commit else None

    def _hash(self, sampled: bool, version: str | None) -> str:
        """Saved runs hold this hash, so what goes into it must stay as it is."""
        contents = [(format_by_name(path), _hash_file(path, sampled)) for path in self.files]
        given = self.options
        options: tuple[Any, ...] = (given.format, given.delimiter, given.quoting, given.encoding, given.header)
        options += () if given.group is None else (given.group,)
        options += (f"skip_rows={given.skip_rows}",) if given.skip_rows else ()
        options += tuple(each and each.fingerprint(sampled) for each in self.lookups)
        dataset = (version, self.dataset.name, self.dataset.split) if self.dataset else None
        return hashlib.sha256(repr((options, contents, self.classes, dataset)).encode()).hexdigest()


def locate(spec: Any, root: Path, options: ReadOptions = _DETECT, streaming: bool = False) -> Source:
    """Resolve a file, glob, folder, list of those, or `{hub: ...}` mapping."""
    if isinstance(spec, Mapping):
        return _locate_hub(spec, root, options, streaming)
    parts = list(spec) if isinstance(spec, Sequence) and not isinstance(spec, str) else [spec]
    if not parts or not all(isinstance(part, str | os.PathLike) and str(part) for part in parts):
        raise InputError(f"{spec!r} is not a file, glob, folder, list of those, or {{hub: ...}} mapping.")
    found = [entry for part in parts for path in _matches(part, root) for entry in _entries(path, options)]
    # In these formats a row lies in several files, so one file's name tells the format of all.
    for name, complete in registry.entries("format_files").items():
        if options.format == name or (not options.format and any(format_by_name(file) == name for file, _ in found)):
            options = replace(options, format=name)
            found = [(file, None) for file in pkgutil.resolve_name(complete)([file for file, _ in found])]
    files, classes = zip(*found, strict=True)
    more = f" and {len(parts) - 1} more" if len(parts) > 1 else ""
    return Source(f"{parts[0]}{more}", options, files, classes)


def files_at(place: Any, root: Path) -> list[Path]:
    """The files on this machine that `place` names: a source, or lists and mappings of sources. Some may be gone."""
    if isinstance(place, Mapping):
        place = place["hub"] if "hub" in place else list(place.values())
    if isinstance(place, list):
        return [file for each in place for file in files_at(each, root)]
    try:
        return [file for file in locate(place, root).files if file.exists()]
    except InputError:
        return []


def _locate_hub(spec: Mapping[str, Any], root: Path, options: ReadOptions, streaming: bool) -> Source:
    keys = ("hub", "name", "split", "revision")
    for key in spec:
        if key not in keys:
            raise InputError(f"A hub source has no key {key!r}. {suggest(key, keys)}")
    repository, name, split, revision = (None if spec.get(key) is None else str(spec[key]) for key in keys)
    if not repository:
        raise InputError("A hub source needs the key `hub`, as in {hub: nyu-mll/glue, name: rte, split: train}.")
    label = "/".join(filter(None, (repository, name, split)))
    folder = (root / os.path.expanduser(repository)).absolute()  # noqa: PTH111
    local = folder.is_dir()
    dataset = hub.find(str(folder) if local else repository, name, split, revision, streaming)
    return Source(label, options, tuple(_walk(folder)) if local else (), dataset=dataset)


def _matches(part: str | os.PathLike[str], root: Path) -> list[Path]:
    pattern = os.path.expanduser(part)  # noqa: PTH111 (Path.expanduser raises on a name like ~notes.csv)
    path = (root / pattern).absolute()
    if os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a name that is too long)
        return [path]
    if not any(mark in pattern for mark in "*?["):
        names = sorted(entry.name for entry in path.parent.glob("*") if not entry.name.startswith("."))
        raise InputError(f"{path} does not exist. {suggest(path.name, names) if names else ''}".strip())
    names = glob.glob(pattern, root_dir=root, recursive=True)  # noqa: PTH207 (Path.glob is relative only)
    paths = sorted({(root / name).absolute() for name in names})
    if not paths:
        raise InputError(f"No file matches {path}.")
    # `**` also matches folders, whose files would then be read twice.
    return [match for match in paths if match.is_file()] or paths


def _entries(path: Path, options: ReadOptions) -> list[tuple[Path, str | None]]:
    """The files at `path`, each with its class where there is a folder per class."""
    files = _data_files(path)
    is_flat = files == [path] or all(file.parent == path for file in files)
    if is_flat:
        return [(file, file.parent.name if options.format == "folder" else None) for file in files]
    has_format = options.format or any(map(format_by_name, files))
    if options.format == "folder" or not has_format:
        # A file beside the class folders gets an empty label, so that it is counted and not lost.
        return [(file, "" if file.parent == path else file.relative_to(path).parts[0]) for file in files]
    return [(file, None) for file in files]


def _data_files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise InputError(f"{path} is not a regular file. Data is read more than once, so save it first.")
    files = [file for file in _walk(path) if file.parent != path or file.stem.lower() not in _NOT_DATA]
    if not files:
        raise InputError(f"The folder {path} holds no data files.")
    return files


def _walk(folder: Path) -> list[Path]:
    """Every file below `folder`, but for hidden ones and those that Spark, Office and macOS leave."""
    files = []
    try:
        for entry in sorted(folder.iterdir()):
            if not entry.name.startswith((".", "~$", "_SUCCESS", "__MACOSX")):
                files += _walk(entry) if entry.is_dir() else [entry]
    except OSError as error:
        raise InputError(f"{folder} cannot be read: {error.strerror}.") from None
    return files


def _hash_file(path: Path, sampled: bool) -> str:
    try:
        with path.open("rb") as file:
            size = path.stat().st_size
            if not sampled or size <= 2 * SAMPLE_BYTES:
                return hashlib.file_digest(file, "sha256").hexdigest()
            digest = hashlib.sha256(file.read(SAMPLE_BYTES))
            file.seek(-SAMPLE_BYTES, io.SEEK_END)
            digest.update(file.read())
            return f"{size}:{digest.hexdigest()}"
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
