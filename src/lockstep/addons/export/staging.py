"""Build an export beside its target, so that one which fails leaves the target as it was."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from lockstep.errors import LockstepError


@contextmanager
def staged(folder: Path, outdated: Sequence[str]) -> Iterator[Path]:
    """Yield an empty folder. If the block succeeds, its files move into `folder`.

    Other files in `folder` are kept, except for those that match a pattern in `outdated`. An earlier export may have
    written them, and a library would read them with the new ones.
    """
    try:
        nearest = next(each for each in (folder.resolve(), *folder.resolve().parents) if each.exists())
        with tempfile.TemporaryDirectory(dir=nearest, prefix=".export.") as scratch:
            ready = Path(scratch)
            yield ready
            for file in [file for pattern in outdated for file in folder.glob(pattern)]:
                if not (ready / file.relative_to(folder)).exists():
                    file.unlink()
            for file in [file for file in ready.rglob("*") if file.is_file()]:
                target = folder / file.relative_to(ready)
                target.parent.mkdir(parents=True, exist_ok=True)
                file.replace(target)
    except OSError as error:
        raise LockstepError(f"Cannot write {folder}: {error.strerror}.") from None
