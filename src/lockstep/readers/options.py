"""The task keys that steer a reader, and the format that a file's name implies."""

import io
from dataclasses import dataclass
from pathlib import Path

from lockstep.errors import InputError, suggest

# The format for each ending of a file's name. The `format` key takes these too.
_SUFFIXES = {name: name for name in ("csv", "tsv", "jsonl", "json", "parquet", "conll", "conllu")}
_SUFFIXES |= {"tab": "tsv", "ndjson": "jsonl", "pq": "parquet", "iob": "conll", "iob2": "conll", "bio": "conll"}
_SUFFIXES |= {"xlsx": "excel", "xlsm": "excel", "xls": "excel", "ods": "excel"}
_FORMATS = _SUFFIXES | {name: name for name in ("excel", "text", "fasttext", "folder")}
_FORMATS |= {"squad": "json", "txt": "text"}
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
    """None means "work it out from the file". Each value is stored in one spelling."""

    format: str | None = None
    delimiter: str | None = None
    quoting: str | bool | int | None = None
    encoding: str | None = None
    header: bool | None = None
    group: str | int | None = None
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
