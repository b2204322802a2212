"""A run's `config.yaml`, from which the run can be repeated. Release 3 wrote each task's key `release` there."""

from typing import Any

from lockstep.errors import InputError


def upgraded_tasks(tasks: dict[str, Any]) -> dict[str, Any]:
    """The section `tasks` in today's terms."""
    upgraded = {}
    for name, keys in tasks.items():
        if isinstance(keys, dict) and "release" in keys:
            if keys["release"] is not None:
                raise InputError(
                    f"tasks.{name}.release: this key is gone, so remove it. A run that has begun continues without it. "
                    "For a new run, CHANGELOG.md lists the keys that take its place."
                )
            keys = {key: value for key, value in keys.items() if key != "release"}
        upgraded[name] = keys
    return upgraded
