"""Where a task's rows come from, and how to tell that they have changed."""

import glob
import hashlib
import io
import os
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

from lockstep.errors import InputError, suggest
from lockstep.readers import hub
from lockstep.readers.options import ReadOptions, format_by_name

SAMPLE_BYTES = 16 * 2**20
_DETECT = ReadOptions()
_NOT_DATA = ("readme", "license", "licence", "thumbs", "desktop")


@dataclass(frozen=True)
class Source:
    """Files in reading order, or a hub data set. Make one with `locate`."""

    name: str
    options: ReadOptions
    files: tuple[Path, ...] = ()
    classes: tuple[str | None, ...] = ()  # per file: its class folder, or None if it is a file of rows
    dataset: hub.HubSet | None = None
    queries: "Source | None" = None  # the texts of the ids in the first column
    corpus: "Source | None" = None  # the texts of the ids in the columns of passages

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
        options = astuple(self.options)[:-1]  # without `keep_blank_rows`
        if self.options.group is None:
            options = options[:-1]
        if self.queries or self.corpus:
            options += tuple(each and each.fingerprint(sampled) for each in (self.queries, self.corpus))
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
