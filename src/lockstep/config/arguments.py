"""The one step before Hydra. It rewrites the command line, so that no key needs a `+` and any path is a value."""

import argparse
import json
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf

from lockstep import registry
from lockstep.config.resolvers import CONF, FOLDERS, escaped
from lockstep.credentials import SECTIONS, concealed, is_secret
from lockstep.errors import InputError
from lockstep.seeds import digest
from lockstep.settings import flattened

GROUPS = sorted({group.name for folder in FOLDERS for group in folder.iterdir() if group.is_dir()} - {"hydra"})
# Their values are text, even if it looks like a number, a list or a sweep. A name may also be `null` or a `${…}`.
TEXT_KEYS = {"text", "pair"}
NAME_KEYS = {"run_dir", "init_from", "ckpt_path", "data.root", "data.cache_dir", "input", "output", "name"}
HYDRA_MAPPINGS = ("hydra.job.env_set.", "hydra.callbacks.")  # Hydra's other keys are fixed, and it checks them


@dataclass(frozen=True)
class Arguments:
    """What a command was given.

    Attributes:
        words: the `key=value` words, with quotes where Hydra needs them.
        flags: the other words, such as `-m` and `--cfg job`.
        config_dir: the user's own folder of config files.
        config_name: the top-level file.
        command: the command's name, or nothing in Python.
    """

    words: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()
    config_dir: Path | None = None
    config_name: str = "train"
    command: str = ""

    def changes(self) -> list[tuple[str, Any]]:
        """Every dotted key that was given and its value, in order. That of `~key` is None."""
        return [(key_of(word), None if word.startswith("~") else parsed(word).value()) for word in self.words]

    def value(self, key: str) -> Any:
        """The last value given for `key`, or None."""
        return dict(self.changes()).get(key)

    def untrusted(self, opens_run_dir: bool = False) -> list[Path]:
        """The saved runs and models that the command opens, unless the user trusts their code."""
        keys = ["init_from", "ckpt_path", *(["run_dir"] if opens_run_dir else [])]
        keys += [key for addon in registry.addons().values() for key in addon.get("opens", ())]
        paths = [Path(str(path)) for path in map(self.value, keys) if path]
        return [] if self.value("trust_code") is True else paths

    def overrides(self) -> list[str]:
        """`words` as Hydra takes them."""
        overrides = [each for word in self.words for each in self._in_hydras_terms(word)]
        if self.value("mixing.policy") and not self.value("mixing"):
            overrides.append("mixing=custom")
        own = self.config_dir and self.config_dir / f"{self.config_name.removesuffix('.yaml')}.yaml"
        if own and own.is_file() and "defaults" not in OmegaConf.load(own):  # such as a run's config.yaml
            overrides.append("+hydra=default")
        return overrides

    def _in_hydras_terms(self, word: str) -> list[str]:
        key, value = key_of(word), word.partition("=")[2]
        if word.startswith("~") or (key.startswith("hydra") and not key.startswith(HYDRA_MAPPINGS)):
            return [word]
        if key == "mixing" and re.fullmatch(r"'?\w+([.:]\w+)+'?", value):  # an import path
            return ["mixing=custom", f"mixing.policy={value}"]
        if key in GROUPS:
            return [f"{key}={'[]' if value == 'null' else _task_options(value) if key == 'task' else value}"]
        if "@" in key or "/" in key or (self.config_dir and (self.config_dir / key).is_dir()):  # another group
            return [word]
        if not re.fullmatch(r"[\w-]+(\.([A-Za-z_][\w-]*|0|[1-9]\d*))*", key, re.ASCII):  # all that Hydra takes as a key
            config = OmegaConf.create()
            OmegaConf.update(config, key, parsed(word).value())
            return [stored(config)]
        return [f"{key}={value}" if key in _listed_keys() else f"++{key}={value}"]


def parse(argv: list[str], command: str, description: str = "") -> Arguments:
    """Sort `argv`, the words after `command`. With a `description`, that is the text of `--help`."""
    parser = argparse.ArgumentParser(
        f"lockstep {command}",
        usage="%(prog)s [key=value ...] [--cfg job]",
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        add_help=bool(description),
        allow_abbrev=False,
    )
    parser.add_argument("--config-dir", "-cd", type=Path, help="a folder of your own, laid out like conf/")
    parser.add_argument("--config-name", "-cn", default="train", help="the top-level file (default: train)")
    parser.add_argument("--cfg", "-c", choices=["job", "hydra", "all"], help="print the settings and stop")
    # `deepspeed` and `torch.distributed.launch` add this flag; the environment says the same.
    parser.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)
    found, rest = parser.parse_known_args(argv)
    if found.config_dir and not found.config_dir.is_dir():
        raise InputError(f"--config-dir: {found.config_dir} is not a folder.")
    words, flags = [], ["--cfg", found.cfg] if found.cfg else []
    for before, word in zip(["", *rest], rest, strict=False):
        if re.match(r"\+{0,2}\w[\w.@/-]*=|~\w", word):
            words.append(_without_secrets(_with_quotes(word, multirun=bool({"-m", "--multirun"} & {*rest}))))
        elif word.startswith("-") or before in ("--info", "-i", "--package", "-p", "--config-path", "-cp"):
            flags.append(word)
        else:
            raise InputError(f"{word!r} is not a setting. Write key=value, with no spaces around the =.")
    return Arguments(tuple(words), tuple(flags), found.config_dir, found.config_name, command)


def key_of(word: str) -> str:
    """The dotted key of an override."""
    return word.partition("=")[0].lstrip("+~")


@cache  # Hydra's parser is slow, and a command asks for its values many times
def parsed(word: str) -> Override:
    """An override as Hydra parses it, but under a stand-in key: Hydra takes only ASCII in a key."""
    return OverridesParser.create().parse_override(f"key={word.partition('=')[2]}")


def quoted(text: object) -> str:
    """`text` as a value that Hydra leaves as it is, whatever it holds."""
    return QuotedString(escaped(str(text)), Quote.single).with_quotes()


def setting(key: str, text: object) -> str:
    """An override whose value stays text."""
    return f"{key}={quoted(text)}"


def stored(config: Any) -> str:
    """Give Hydra `config`, and return the override that adds it after all files."""
    group = f"config_{digest(str(config))}"
    ConfigStore.instance().store("values", config, group, "_global_")
    return f"+{group}=values"


def _with_quotes(word: str, multirun: bool) -> str:
    """`word`, with quotes around its value if Hydra would refuse or misread it."""
    key, _, value = word.partition("=")
    is_text = key_of(key) in TEXT_KEYS or (key_of(key) in NAME_KEYS and value != "null" and not value.startswith("${"))
    try:
        is_sweep = parsed(word).is_sweep_override()
    except HydraException:  # as for a path with spaces or accents
        if value.startswith("[") and value.endswith("]") and not is_text:
            return f"{key}=[{','.join(quoted(item.strip()) for item in value[1:-1].split(','))}]"
        return setting(key, value)
    if not is_sweep:
        return setting(key, value) if is_text and not value.startswith(("'", '"')) and "=" in word else word
    if key == "run_dir" or key.startswith("hydra.") or (not multirun and (is_text or "/" in value)):
        return setting(key, value)  # one text with a comma in it
    return word


def _without_secrets(word: str) -> str:
    """Hydra prints its overrides and a sweep saves them, as do trackers, so a secret is concealed before that."""
    key, (left, _, right) = key_of(word), word.partition("=")
    if key.partition(".")[0] not in SECTIONS or not right:
        return word
    if parsed(word).is_sweep_override():
        if is_secret(key, right):
            raise InputError(f"{key}: a sweep cannot vary a secret. If the comma is part of it, put it in quotes.")
        return word
    value = concealed(key, parsed(word).value())
    return word if value == parsed(word).value() else f"{left}={_as_override(value)}"


def _as_override(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{{','.join(f'{key}:{_as_override(each)}' for key, each in value.items())}}}"
    if isinstance(value, list):
        return f"[{','.join(map(_as_override, value))}]"
    return QuotedString(value, Quote.single).with_quotes() if isinstance(value, str) else json.dumps(value)


def _task_options(value: str) -> str:
    """`value`, with each path of a task file replaced by an option of the group `task`."""
    return re.sub(r"""'(?:\\.|[^'\\])*\.ya?ml'|"[^"]*\.ya?ml"|[^\s,\[('"][^,\]]*\.ya?ml""", _task_option, value)


def _task_option(found: re.Match[str]) -> str:
    path = Path(str(parsed(f"={found[0]}").value())).expanduser().absolute()
    if not path.is_file():
        raise InputError(f"task={found[0]}: {path} does not exist.")
    try:
        config = OmegaConf.load(path)
    except UnicodeDecodeError:
        raise InputError(f"{path}: the text is not UTF-8. Save the file as UTF-8.") from None
    if not (isinstance(config, DictConfig) and (config.get("tasks") or "defaults" in config)):
        raise InputError(f"{path}: the file needs a `tasks:` mapping of names to tasks, each with its `kind`.")
    name = f"{re.sub(r'[^A-Za-z0-9]', '_', path.stem)}_x{digest(path)}"
    tree: Any = OmegaConf.to_container(config)  # a launcher saves the stored configs with each job
    config.update({key: concealed(f"{path.stem}.{key}", tree[key]) for key in SECTIONS if key in tree})
    ConfigStore.instance().store(name, config, "task", "_global_", provider=str(path))
    return name


@cache
def _listed_keys() -> set[str]:
    """Those of `conf/train.yaml`. Any other key is added with `++`, and refused later if it is no setting."""
    tree: Any = OmegaConf.to_container(OmegaConf.load(CONF / "train.yaml"))
    return set(flattened(tree))
