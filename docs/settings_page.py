"""Print the manual's page of all settings, which is `docs/reference/settings.md`."""

import json
from collections.abc import Iterable

from pydantic.fields import FieldInfo

from lockstep.keywords import DATA_KEYWORDS, MODULE_KEYWORDS, all_fields
from lockstep.schema import declared
from lockstep.tasks.spec import TaskSpec

INTRODUCTION = """# Settings

```bash
lockstep train task=mixed optim.lr=2e-5 tasks.intent.prob=0.7 --cfg job
```

That prints the settings that the command would use, and stops. Any key below can be given in this way.
This page is generated from `src/lockstep/settings.py` and `src/lockstep/tasks/spec.py`.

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
    for key, field in all_fields():
        title = f"`{key.partition('.')[0]}`" if "." in key else "The run"
        sections.setdefault(title, []).append([*_cells(key, field), keywords.get(key, "")])
    parts = [INTRODUCTION]
    for title, rows in sections.items():
        parts.append(_table(title, ["Key", "Default", "Meaning", "Affects", "Python"], rows))
    task_rows = [_cells(key, field) for key, field in all_fields(TaskSpec)]
    parts.append(_table("A task's keys, under `tasks.NAME`", ["Key", "Default", "Meaning", "Affects"], task_rows))
    return "\n".join(parts)


def _cells(key: str, field: FieldInfo) -> list[str]:
    default = "required" if field.is_required() else f"`{json.dumps(field.get_default(call_default_factory=True))}`"
    meaning = str(field.description).replace("_target_", "`_target_`")
    return [f"`{key}`", default.replace('"', ""), meaning, declared(field, "affects")]


def _table(title: str, columns: list[str], rows: Iterable[list[str]]) -> str:
    lines = [f"| {' | '.join(row)} |\n" for row in (columns, ["---"] * len(columns), *rows)]
    return f"## {title}\n\n{''.join(lines)}"


if __name__ == "__main__":
    print(page(), end="")
