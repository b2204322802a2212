"""Read config files as people write them: any header or none, tabs, a byte order mark, unquoted names."""

import codecs
import re
from pathlib import Path

import yaml
from hydra._internal.core_plugins import file_config_source
from hydra.plugins.config_source import ConfigLoadError, ConfigResult
from omegaconf import OmegaConf

from lockstep.config.arguments import literal
from lockstep.config.verbatim import ITEM, KEY, Place, is_name
from lockstep.errors import InputError

# Files of these groups set keys at the top level, so `# @package _global_` may be left out.
GLOBAL_GROUPS = ("task", "experiment", "hparams_search", "cluster", "logger", "speed", "debug")
TEXT, MERGE = "tag:yaml.org,2002:str", "tag:yaml.org,2002:merge"


class FileConfigSource(file_config_source.FileConfigSource):
    """Takes the place of Hydra's reader of files. Hydra accepts that only from a class with the same name."""

    def load_config(self, config_path: str) -> ConfigResult:
        file = Path(self.path, self._normalize_file_name(config_path))
        if not file.is_file():
            raise ConfigLoadError(f"Config not found : {file}")
        file = file.readlink() if file.is_symlink() else file
        text = _decoded(file)
        root = _parsed(text, file)
        package = _declared_package(text) or _implied_package(config_path.partition("/")[0], root, file)
        place = tuple(part for part in (package or "").split(".") if part not in ("", "_global_"))
        _keep_names(root, place, file)
        config = OmegaConf.create(yaml.serialize(root))
        return ConfigResult(self.provider, f"file://{self.path}", config, {"package": package})


def _decoded(file: Path) -> str:
    content = file.read_bytes()
    try:
        text = content.decode("utf-16" if content[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = content[: error.start].count(b"\n") + 1
        raise InputError(f"{file}, line {line}: the text is not UTF-8. Save the file as UTF-8.") from None
    # Text that was copied from a web page may be indented with no-break spaces.
    return re.sub(r"(?m)^[ \xa0]+", lambda indent: " " * len(indent[0]), text)


def _parsed(text: str, file: Path) -> yaml.Node:
    """The file's one document, with each word as it was typed. A tab that YAML would refuse counts as spaces."""
    try:
        documents = [node for node in yaml.compose_all(text, yaml.SafeLoader) if node.value]
    except yaml.MarkedYAMLError as error:
        assert error.problem_mark
        where, index = f"{file}, line {error.problem_mark.line + 1}", error.problem_mark.index
        if text[index : index + 1] != "\t":
            begun = f" ({error.context}, from line {error.context_mark.line + 1})" if error.context_mark else ""
            raise InputError(f"{where}: this is not valid YAML: {error.problem}{begun}.") from None
        indents = "".join(re.findall(r"(?m)^[ \t]+(?=[^\s#])", text))
        if " " in indents and "\t" in indents:
            raise InputError(f"{where}: tabs and spaces are mixed in the indentation. Use spaces only.") from None
        spaced = re.sub(r"(?m)^\t+", lambda tabs: " " * len(tabs[0]), text)
        return _parsed(f"{spaced[:index]} {spaced[index + 1 :]}", file)
    except yaml.YAMLError as error:
        raise InputError(f"{file}: this is not valid YAML: {str(error).splitlines()[0]}.") from None
    if len(documents) > 1:
        raise InputError(f"{file}, line {documents[1].start_mark.line}: `---` starts a second document. Remove it.")
    if documents and not isinstance(documents[0], yaml.MappingNode):
        raise InputError(f"{file} must hold lines of `key: value`, not a list or plain text.")
    return documents[0] if documents else yaml.MappingNode("tag:yaml.org,2002:map", [])


def _declared_package(text: str) -> str | None:
    """Hydra looks at the first line only. Here comments and `---` may come before it."""
    found = re.match(r"(?:\s*(?:#.*|---.*|%.*)\n)*?\s*(?:---\s*)?#\s*@package:?[ \t]+(\S+)", text)
    return found[1] if found else None


def _implied_package(group: str, root: yaml.Node, file: Path) -> str | None:
    """A task file may leave out `tasks:`. If it also leaves out the task's name, that is the file's name."""
    entries = {str(key.value): value for key, value in root.value if key.value != "defaults"}
    if group == "task" and entries and "tasks" not in entries:
        if _is_task(root):
            return "tasks." + re.sub(r"[^\w-]", "_", file.stem)
        if all(map(_is_task, entries.values())):
            return "tasks"
    return "_global_" if group in GLOBAL_GROUPS or (group == "model" and "model" in entries) else None


def _is_task(node: yaml.Node) -> bool:
    if not isinstance(node, yaml.MappingNode):
        return False
    return any(key.tag == MERGE or (key.value == "kind" and value.id == "scalar") for key, value in node.value)


def _keep_names(node: yaml.Node, place: Place, file: Path) -> None:
    """Quote the names of tasks, labels and columns, and refuse a key that is given twice."""
    if isinstance(node, yaml.ScalarNode):
        if is_name(place, node.value):
            node.tag, node.style = TEXT, '"'
            node.value = literal(node.value) if node.value == "???" and place[-1] == ITEM else node.value
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _keep_names(item, (*place, ITEM), file)
    else:
        lines: dict[str, int] = {}
        for key, value in node.value:
            if key.tag == MERGE:
                for merged in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    _keep_names(merged, place, file)
                continue
            name, line = str(key.value), key.start_mark.line + 1
            if name in lines:
                raise InputError(f"{file}, line {line}: {name!r} is given twice, first on line {lines[name]}.")
            lines[name] = line
            _keep_names(key, (*place, KEY), file)
            _keep_names(value, (*place, name), file)
