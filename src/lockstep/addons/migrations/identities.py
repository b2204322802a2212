"""A run's identity, as `provenance.json` and checkpoints hold it. Up to release 3 it had no list of `defaults`."""

import json
import re
from collections.abc import Mapping
from typing import Any

from lockstep.addons.migrations.manifests import decisions_of_release_2
from lockstep.addons.migrations.settings import moved
from lockstep.settings import MODULE_KEYWORDS, default_of, flattened

# Under a user's own Trainer, release 2 recorded a part of the identity, by these names.
OWN_TRAINER_KEYS = MODULE_KEYWORDS | {"batch_size": "data.batch_size", "gradient_clip_val": "trainer.gradient_clip_val"}
# The defaults of releases 1 to 3, where those may not be today's.
FORMER_DEFAULTS = {"model.dropout": None, "trainer.max_epochs": 5, "checkpoint.select": "best"}
FORMER_DEFAULTS |= {"trainer.check_val_every_n_epoch": 1}


def _is_from_release_2(identity: Mapping[str, Any]) -> bool:
    """Or from release 1. Release 3 continued such a run by giving its tasks the key `release`."""
    has_the_key = any(value == 2 for key, value in identity.items() if re.fullmatch(r"tasks\.[^.]+\.release", key))
    return has_the_key or ("tasks" in identity and "data.split_seed" not in identity)


def upgraded_identity(recorded: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    """`recorded` in today's terms. What it could not record is taken from `now`."""
    identity = _plain(recorded)
    spelt_now = {json.dumps(_plain({key: value})): (key, value) for key, value in now.items()}
    is_early, now = _is_from_release_2(identity), _plain(now)
    identity = {
        key: value for key, value in identity.items() if not re.fullmatch(r"tasks\.[^.]+\.release|prototypes", key)
    }
    if "optimizer_args" in identity:
        arguments = flattened(identity.pop("optimizer_args"), "optim.")
        renamed = {OWN_TRAINER_KEYS.get(key, key): value for key, value in identity.items()}
        identity = now | {key: value for key, value in renamed.items() if key in now or key.startswith("content of ")}
        identity |= arguments
        if identity.get("checkpoint.select") == "auto":  # its `BestModel` is left to the default
            identity["checkpoint.select"] = FORMER_DEFAULTS["checkpoint.select"]
    # Whether the user gave a value was not recorded, so any that may have been a default counts as one.
    defaults = {key for key, value in identity.items() if value in (default_of(key), FORMER_DEFAULTS.get(key, ...))}
    defaults |= {key for key, value in identity.items() if key.endswith(".options.prototypes") and value is False}
    defaults.add("optim.lr")
    if is_early:
        defaults.add("data.max_length")  # a recipe may have set it then
        # The recipe for MRPC names the label that was the default then.
        identity = {key: value for key, value in now.items() if key.endswith(".options.positive")} | identity
        if identity.get("exact"):
            identity.setdefault("model.kernels", "torch")
            defaults.add("model.kernels")
    identity = dict(spelt_now.get(json.dumps({key: value}), (key, value)) for key, value in identity.items())
    return identity | {"defaults": sorted(defaults & identity.keys())}


def with_added_settings(recorded: Mapping[str, Any]) -> dict[str, Any]:
    """An update that has not recorded `protection.keep_options` kept none."""
    if not recorded.get("keep_tasks") or (key := "protection.keep_options") in recorded:
        return dict(recorded)
    return {**recorded, key: False, "defaults": sorted([*recorded["defaults"], key])}


def _plain(identity: Mapping[str, Any]) -> dict[str, Any]:
    """Release 1 recorded the labels `true` and `false` as "True" and "False"."""
    text = moved(json.dumps(dict(identity)))
    return json.loads(re.sub(r'(?<=[".])(True|False)"', lambda found: found[0].lower(), text))


def tasks_of_identity(identity: Mapping[str, Any]) -> dict[str, Any]:
    """As much of `tasks.json` as an identity shows. A checkpoint of format 1, away from its run, has nothing else."""
    tasks = {}
    for name in identity["tasks"] if _is_from_release_2(identity) else ():
        if kind := identity.get(f"tasks.{name}.kind"):
            length = identity.get(f"tasks.{name}.max_length") or identity.get("data.max_length") or 128
            decided = decisions_of_release_2(kind, is_tagger=kind == "tagging", config={})
            tasks[name] = {"spec": {"kind": kind}, "decided": decided | {"max_length": length, "held_out": ""}}
    return tasks
