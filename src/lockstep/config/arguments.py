"""The command line, tidied so that Hydra takes it: flags anywhere, and any path as a value."""

import argparse
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from lockstep.config.verbatim import literal, typed_value
from lockstep.errors import InputError

# Their values are text, even if it looks like a number, a list or a sweep. A name may also be `null` or a `${…}`.
TEXT_KEYS = {"text", "pair"}
NAME_KEYS = {"run_dir", "init_from", "ckpt_path", "data.root", "data.cache_dir", "input", "output", "name"}
FOLDER_KEYS = {"hydra.run.dir": "run_dir", "hydra.sweep.dir": "run_dir"}
REMOVE = object()  # the value of `~key`


@dataclass(frozen=True)
class Arguments:
    """What a command was given.

    Attributes:
        overrides: the `key=value` words, in Hydra's syntax.
        config_dir: the user's own folder of config files.
        config_name: the top-level file.
        multirun: whether `-m` was given.
        show: the value of `--cfg`, which asks to print the settings and stop.
        values: further values by dotted key, from Python.
        command: the command's name, or nothing in Python.
    """

    overrides: tuple[str, ...] = ()
    config_dir: Path | None = None
    config_name: str = "train"
    multirun: bool = False
    show: str | None = None
    values: Mapping[str, Any] = field(default_factory=dict)
    command: str = ""

    def changes(self) -> list[tuple[str, Any]]:
        """Every dotted key that was given and its value, in order."""
        changes = []
        for word in self.overrides:
            key, text = key_of(word), word.partition("=")[2]
            changes.append((key, REMOVE if word.startswith("~") else typed_value(key, text)))
        return [*changes, *self.values.items()]

    def value(self, key: str) -> Any:
        """The last value given for `key`, or None."""
        value = dict(self.changes()).get(key)
        return None if value is REMOVE else value


def key_of(word: str) -> str:
    """The dotted key of an override."""
    return word.partition("=")[0].lstrip("+~")


def value_of(word: str) -> Override:
    """An override as Hydra parses it, but under a stand-in key: Hydra takes only ASCII in a key."""
    return OverridesParser.create().parse_override(f"key={word.partition('=')[2]}")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See {self.prog} --help.")


def parse(argv: list[str], command: str, description: str) -> Arguments:
    """Read `argv`, the words after `command`. `description` is the text of `--help`."""
    parser = _Parser(
        f"lockstep {command}", description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--config-dir", "-cd", type=Path, help="a folder of your own, laid out like conf/")
    parser.add_argument("--config-name", "-cn", default="train", help="the top-level file (default: train)")
    parser.add_argument("--cfg", "-c", choices=["job", "hydra", "all"], help="print the settings and stop")
    parser.add_argument("--resolve", action="store_true", help=argparse.SUPPRESS)  # they always are
    if command == "train":
        parser.add_argument("--multirun", "-m", action="store_true", help="sweep: -m seed=0,1 optim.lr=1e-4,3e-5")
    found = parser.parse_intermixed_args(argv)
    multirun = getattr(found, "multirun", False)
    overrides = tuple(_tidy(word, multirun) for word in found.overrides)
    return Arguments(overrides, found.config_dir, found.config_name, multirun, found.cfg, command=command)


def quoted(text: object) -> str:
    """`text` as a value that Hydra leaves as it is, whatever it holds."""
    return QuotedString(literal(str(text)), Quote.single).with_quotes()


def setting(key: str, text: object) -> str:
    """An override whose value stays text."""
    return f"{key}={quoted(text)}"


def _tidy(word: str, multirun: bool) -> str:
    """`word`, with quotes around its value if Hydra would refuse or misread it."""
    key, equals, value = word.partition("=")
    if not re.fullmatch(r"(\+{0,2}|~)[\w.@/-]+", key) or not (equals or key.startswith("~")):
        raise InputError(f"{word!r} is not a setting. Write key=value, with no spaces around the =.")
    key = FOLDER_KEYS.get(key, key)
    word = key + equals + value
    try:
        is_sweep = value_of(word).is_sweep_override()
    except HydraException:  # as for a path with spaces or accents
        if value.startswith("[") and value.endswith("]") and key_of(key) not in TEXT_KEYS | NAME_KEYS:
            return f"{key}=[{','.join(quoted(item.strip()) for item in value[1:-1].split(','))}]"
        return setting(key, value)
    if is_sweep:
        return _tidy_several(key, value, multirun)
    return setting(key, value) if _is_bare_text(key, value) else word


def _is_bare_text(key: str, value: str) -> bool:
    if key.startswith("~") or value.startswith(("'", '"')):
        return False
    if key_of(key) in NAME_KEYS:
        return value != "null" and not value.startswith("${")
    return key_of(key) in TEXT_KEYS


def _tidy_several(key: str, value: str, multirun: bool) -> str:
    """Hydra takes `value` for a sweep. It may also be one text with a comma in it."""
    if key_of(key).startswith(("hydra.", "hydra/")):  # a search space, or a list of partitions
        return setting(key, value)
    if multirun and key != "run_dir":
        return f"{key}={value}"
    if key_of(key) in TEXT_KEYS | NAME_KEYS or value == "," or "/" in value:
        return setting(key, value)
    raise InputError(f"{key}={value} has several values. For a list write '{key}=[{value}]'; for a sweep add -m.")
