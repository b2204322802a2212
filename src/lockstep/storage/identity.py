"""A run's identity: all that decides its result. Every resume compares it, whoever built the `Trainer`."""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from lockstep import registry
from lockstep.settings import Settings, default_of

if TYPE_CHECKING:
    from lockstep.datamodule import MultiTaskDataModule
    from lockstep.module import MultiTaskModule

Identity = dict[str, Any]  # settings by dotted key, and hashes under keys such as "content of the encoder"
DEFAULTS = "defaults"  # in an identity, the list of the settings that were left to their defaults
MAX_NAMED = 4
# For these, values that Python calls equal mean different things: 1 is a count, 1.0 a share, and true is all.
TYPED = ("model.freeze", "trainer.val_check_interval", "trainer.limit_train_batches", "trainer.limit_val_batches")


def identity(settings: Settings, module: MultiTaskModule, data: MultiTaskDataModule) -> Identity:
    """The settings that decide the result, and hashes of what they name. Call it before training."""
    found = settings.decisive() | {"tasks": sorted(data.tasks), "optim.lr": module.optimization.lr}
    found["content of the tokenizer"] = data.pretrained.tokenizer.fingerprint
    for split, feeds in data.splits.items():
        found |= {f"content of tasks.{name}.{split}": feed.docs.fingerprint for name, feed in feeds.items()}
    for feature in module.features:
        found |= feature.fingerprints()
    checksum = 0
    for parameter in module.network.encoder.parameters():
        checksum = zlib.crc32(parameter.detach().cpu().contiguous().numpy().data, checksum)
    return found | {"content of the encoder": f"{checksum:08x}"}


def with_defaults_listed(found: Identity, module: MultiTaskModule, data: MultiTaskDataModule) -> Identity:
    """`found` with its `DEFAULTS`. A resumed run keeps the list that it began with."""
    defaults = {key for key, value in found.items() if value == default_of(key)}
    if module.optimization.settings.lr == "auto":
        defaults.add("optim.lr")
    if data.begun:
        defaults.update(in_todays_terms(data.begun.identity, found).get(DEFAULTS, ()))
    return found | {DEFAULTS: sorted(defaults & found.keys())}


def in_todays_terms(recorded: Mapping[str, Any], now: Mapping[str, Any]) -> Identity:
    """A `recorded` identity, as JSON gives it back. What an earlier format could not record is taken from `now`."""
    if recorded and DEFAULTS not in recorded:
        recorded = registry.migrate("run", recorded, now)
    for upgraded in registry.all_of("migrations", "added settings"):
        recorded = upgraded(recorded)
    return json.loads(json.dumps(recorded))


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    """Name what differs between a recorded identity and the present one, or return nothing."""
    before, now, found = in_todays_terms(before, now), json.loads(json.dumps(now)), []
    gone = set(before.get(DEFAULTS, ())) - now.keys()  # the keys of an add-on that was not used, and has been deleted
    for key in sorted((before.keys() | now.keys()) - {DEFAULTS, *gone}, key=lambda key: (key != "tasks", key)):
        old, new = before.get(key, default_of(key)), now.get(key, default_of(key))
        if old == new and (key not in TYPED or type(old) is type(new)):
            continue
        found.append(f"the {key}" if key.startswith("content of ") else f"{key} ({old!r:.60} against {new!r:.60})")
    more = f" and {len(found) - MAX_NAMED} more" if len(found) > MAX_NAMED else ""
    return ", ".join(found[:MAX_NAMED]) + more
