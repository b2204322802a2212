"""Print the manual's page of the template's settings, which is `docs/reference/settings.md`."""

import inspect
import json
from collections.abc import Iterable

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from lockstep.schema import Section, declared
from lockstep.settings import DATA_KEYWORDS, MODULE_KEYWORDS, Settings, all_fields
from lockstep.tasks.spec import TaskSpec

INTRODUCTION = """# Settings

```bash
lockstep train task=mixed optim.lr=2e-5 tasks.intent.prob=0.7 --cfg job --resolve
```

That prints the settings that the command would use, and stops. Any key below can be given in this way.
This page is generated from `src/lockstep/settings.py` and `src/lockstep/tasks/spec.py`.
An add-on's keys are on its own page.

The column *Affects* says what another value changes, and so whether a run can be resumed with it.

| Affects | Meaning | A resume with another value |
| --- | --- | --- |
| result | the weights or the scores | is refused |
| rounding | only their last bits | is refused under `exact` |
| content | it names files | is refused if what they hold has changed |
| nothing | at most the speed, the memory or the logs | goes ahead |

The column *Python* gives the keyword of `MultiTaskDataModule` (data) or `MultiTaskModule` (model), if there is one.
"""


def page() -> str:
    keywords = {key: f"data: `{name}`" for name, key in DATA_KEYWORDS.items()}
    keywords |= {key: f"model: `{name}`" for name, key in MODULE_KEYWORDS.items()}
    sections: dict[str, list[list[str]]] = {}
    for key, field in _fields_of_template(Settings):
        title = f"`{key.partition('.')[0]}`" if "." in key else "The run"
        sections.setdefault(title, []).append([*_cells(key, field), keywords.get(key, "")])
    parts = [INTRODUCTION]
    for title, rows in sections.items():
        parts.append(_table(title, ["Key", "Default", "Meaning", "Affects", "Python"], rows))
    task_rows = [_cells(key, field) for key, field in _fields_of_template(TaskSpec)]
    parts.append(_table("A task's keys, under `tasks.NAME`", ["Key", "Default", "Meaning", "Affects"], task_rows))
    return "\n".join(parts)


def addon_of(section: type[BaseModel], key: str) -> str | None:
    """The add-on that declares this dotted key, or None if the template does."""
    name, _, rest = key.partition(".")
    for base in reversed(section.__mro__):
        if name in inspect.get_annotations(base):
            if base.__module__.startswith("lockstep.addons."):
                return base.__module__.split(".")[2]
            break
    return addon_of(section.model_fields[name].annotation, rest) if rest else None


def _fields_of_template(section: type[Section]) -> list[tuple[str, FieldInfo]]:
    return [(key, field) for key, field in all_fields(section) if not addon_of(section, key)]


def _cells(key: str, field: FieldInfo) -> list[str]:
    default = "required" if field.is_required() else f"`{json.dumps(field.get_default(call_default_factory=True))}`"
    meaning = str(field.description).replace("_target_", "`_target_`")
    return [f"`{key}`", default.replace('"', ""), meaning, declared(field, "affects")]


def _table(title: str, columns: list[str], rows: Iterable[list[str]]) -> str:
    lines = [f"| {' | '.join(row)} |\n" for row in (columns, ["---"] * len(columns), *rows)]
    return f"## {title}\n\n{''.join(lines)}"


if __name__ == "__main__":
    print(page(), end="")
