"""Data sets on the Hugging Face hub, or in a local folder laid out like one.

This is the only file that relies on undocumented names of `datasets`: a builder's `hash` and class, and the cache's
place.
"""

import hashlib
import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from lockstep.errors import InputError, suggest
from lockstep.readers.columns import Request, Row, pick_by_column, positions

SHORT_COMMIT = 7  # the fewest digits that name a commit


@dataclass(frozen=True)
class HubSet:
    repository: str
    name: str | None
    split: str
    commit: str | None  # None for a local folder, whose files are hashed instead
    streaming: bool
    urls: tuple[str, ...] = ()  # of the split's data files

    @cached_property
    def content(self) -> str:
        """A hash of the rows. A stream is too long for that, so it has its first rows and its files' git ids."""
        from huggingface_hub import HfFileSystem

        digest = hashlib.sha256()
        for batch in islice(_batches(self, self.repository, ""), 1 if self.streaming else None):
            digest.update(json.dumps(batch, default=lambda value: type(value).__name__).encode())
        if self.streaming:
            with _quietly(self.repository):
                for url in self.urls:
                    version = HfFileSystem().info(url)["blob_id"] if url.startswith("hf://") else url
                    digest.update(version.encode())
        return digest.hexdigest()


def find(repository: str, name: str | None, split: str | None, revision: str | None, streaming: bool) -> HubSet:
    """Check that the set exists, and pin its commit so that every rank reads the same rows."""
    with _quietly(repository) as datasets:
        builder = datasets.load_dataset_builder(repository, name, revision=revision)
    splits = [str(known) for known in builder.config.data_files or builder.info.splits or ()]
    if split is None and len(splits) != 1:
        raise InputError(f"The data set {repository} needs a `split`. {suggest('', splits)}")
    split = split or splits[0]
    urls: list[str] = []
    for part in split.split("+"):
        unsliced = part.partition("[")[0].strip()  # train[:10%] is a part of train
        if splits and unsliced not in splits:
            raise InputError(f"The data set {repository} has no split {part!r}. {suggest(part, splits)}")
        urls += (builder.config.data_files or {}).get(unsliced, ())
    commit = None if Path(repository).is_dir() else builder.hash
    # Without the hub, `datasets` takes the latest copy in its cache, whatever the revision.
    if commit and revision and type(builder).__name__ == "Cache" and not _is_revision(commit, repository, revision):
        raise InputError(
            f"The data set {repository} is wanted at the revision {revision}. The hub is out of reach, and the latest "
            f"copy in the cache is at {commit}. Connect to the hub, or use a cache that has only that revision."
        )
    return HubSet(repository, name, split, commit, streaming, tuple(urls))


def _is_revision(commit: str, repository: str, revision: str) -> bool:
    """Whether `revision` names `commit`, as far as the hub's cache can tell."""
    from huggingface_hub import try_to_load_from_cache

    card = try_to_load_from_cache(repository, "README.md", revision=revision, repo_type="dataset")
    if isinstance(card, str):  # its folder is named after the commit
        return Path(card).parent.name == commit
    return len(revision) >= SHORT_COMMIT and commit.startswith(revision)


def read_hub(source: HubSet, request: Request, where: str, version: str, keep_blank_rows: bool) -> Iterator[Row]:
    """The requested cells. `where` names the set in messages, and `version` keys the cache of a local folder."""
    line = 1
    signed: set[int | None] = set()  # columns in which -1 is an ordinary number
    for batch in _batches(source, where, version):
        names, stored = list(batch), list(batch.values())
        wanted: list[list[Any] | None] = []
        for column, at in zip(request.all_columns, positions(request, names, where), strict=True):
            cells = None if at is None else stored[at]
            if any(isinstance(cell, float) and cell < 0 and cell != -1 for cell in cells or ()):
                signed.add(at)
            if cells and column.key == "label" and at not in signed:  # as in the unlabelled test set of STS-B
                cells = [None if isinstance(cell, float) and cell == -1 else cell for cell in cells]
            wanted.append(cells)
        lines = range(line, line + len(stored[0]))
        yield from pick_by_column(wanted, request, names, lines, keep_blank_rows, stored if request.whole_rows else ())
        line += len(stored[0])


def _batches(source: HubSet, where: str, version: str) -> Iterator[dict[str, list[Any]]]:
    """Each column's cells, for 1,024 rows at a time, with class labels as their names."""
    with _quietly(where) as datasets:
        # `datasets` caches a local folder by name and would serve stale rows, so each version has its own.
        cache = str(Path(datasets.config.HF_DATASETS_CACHE, "lockstep", version)) if version else None
        dataset = datasets.load_dataset(
            source.repository,
            source.name,
            split=source.split,
            revision=source.commit,
            streaming=source.streaming,
            cache_dir=cache,
        )
        # Plain iteration would divide a stream among loader workers, which the caller does itself.
        batches = dataset.iter(batch_size=1024)
    features = dataset.features or {}
    while True:
        with _quietly(where):
            if (batch := next(batches, None)) is None:
                return
            named = {name: [class_names(cell, features.get(name)) for cell in cells] for name, cells in batch.items()}
        yield named


def class_names(cell: Any, feature: Any) -> Any:
    """`cell` with each class label's name in place of its number. `feature` is its column's type in `datasets`."""
    if isinstance(cell, list):
        inner = getattr(feature, "feature", None)
        return [class_names(item, inner) for item in cell]
    if isinstance(cell, int) and hasattr(feature, "names"):
        return None if cell < 0 else feature.names[cell]
    return cell


@contextmanager
def _quietly(where: str) -> Iterator[Any]:
    """The `datasets` module with its bars and warnings off, and its failures as one short message."""
    import datasets
    from huggingface_hub import utils as hub_utils

    had_bars = not datasets.are_progress_bars_disabled()
    had_hub_bars = not hub_utils.are_progress_bars_disabled()
    level = logging.root.manager.disable
    with warnings.catch_warnings(action="ignore"):
        try:
            logging.disable(logging.ERROR)
            datasets.disable_progress_bars()
            hub_utils.disable_progress_bars()
            yield datasets
        except InputError:
            raise
        except Exception as error:  # `datasets` has no base class for its failures
            cause = " ".join(str(error.__cause__ or error).split())[:300]
            raise InputError(f"The data set {where} cannot be loaded: {cause}") from None
        finally:
            logging.disable(level)
            if had_bars:
                datasets.enable_progress_bars()
            if had_hub_bars:
                hub_utils.enable_progress_bars()
