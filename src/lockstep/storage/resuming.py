"""A resumed run goes on with what it decided when it began, so that a change of a default cannot change its result."""

from __future__ import annotations

import json
import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from lockstep import registry
from lockstep.errors import InputError
from lockstep.keywords import as_tree, default_of
from lockstep.settings import Settings
from lockstep.storage.checkpoints import LAST, description_in, load_checkpoint
from lockstep.storage.identity import DEFAULTS, Identity, in_todays_terms
from lockstep.storage.initial_weights import new_network
from lockstep.storage.manifest import description_at
from lockstep.storage.run_folder import begun_identity
from lockstep.storage.saved_model import manifest_in
from lockstep.tasks.base import Task
from lockstep.tasks.survey import Survey, folded

if TYPE_CHECKING:
    from lockstep.datamodule import MultiTaskDataModule
    from lockstep.module import MultiTaskModule

log = logging.getLogger(__name__)


class Begun(NamedTuple):
    """What an earlier start of a run has recorded.

    Attributes:
        identity: As it was recorded.
        tasks: Their part of `tasks.json`.
        config: The encoder's `config.json`.
        checkpoint: Where its weights are.
    """

    identity: Identity
    tasks: dict[str, Any]
    config: dict[str, Any]
    checkpoint: Path

    @classmethod
    def of(cls, identity: Identity, description: Mapping[str, bytes], checkpoint: Path) -> Begun:
        if not description:
            is_earlier = identity and DEFAULTS not in identity
            tasks = registry.migrate("run without a model", identity) if is_earlier else {}
            return cls(identity, tasks, {}, checkpoint)
        return cls(identity, manifest_in(description)["tasks"], json.loads(description["config.json"]), checkpoint)

    def decided(self, name: str, kind: str) -> dict[str, Any] | None:
        task = self.tasks.get(name)
        return task["decided"] if task and task["spec"]["kind"] == kind else None


def begun_run(run_dir: Path, ckpt_path: Path | None = None) -> Begun | None:
    """The run in `run_dir` if that has saved any work, or else the run of `ckpt_path`, if there is one."""
    if identity := begun_identity(run_dir):
        last = run_dir / LAST
        with suppress(InputError, ValueError, KeyError):  # the checkpoint has a copy
            if description := description_at(run_dir / "model"):
                return Begun.of(identity, description, last)
        return Begun.of(identity, description_in(load_checkpoint(last), last) if last.exists() else {}, last)
    return begun_by(load_checkpoint(ckpt_path), ckpt_path) if ckpt_path else None


def begun_by(checkpoint: Mapping[str, Any], path: Path) -> Begun:
    """A checkpoint of the user's own `Trainer` may have no identity."""
    return Begun.of(checkpoint.get("identity") or {}, description_in(checkpoint, path), path)


def with_begun_defaults(settings: Settings, begun: Begun) -> Settings:
    """`settings`, in which each key that was and is left to its default has the value that the run began with."""
    asked = settings.decisive()
    then = in_todays_terms(begun.identity, asked)
    changes = {}
    for key in then.get(DEFAULTS, ()):
        is_asked_for = key in asked or (key.startswith("tasks.") and key.split(".")[1] in settings.tasks)
        # A setting that the run never recorded may now be `auto` because a recipe says so.
        is_left_open = asked.get(key) == default_of(key) or (asked.get(key) == "auto" and key not in begun.identity)
        if is_asked_for and is_left_open and asked.get(key) != then[key]:
            changes[key] = then[key]
            if key != "optim.lr":  # its default is no number, so it always differs
                log.info(f"This run began with {key}={json.dumps(then[key])}, and continues with it.")
    return settings.changed(**as_tree({key: key for key in changes}, changes)) if changes else settings


def check_same_rows(begun: Begun, data: MultiTaskDataModule) -> None:
    """Refuse to continue a run on files that have not changed, and yet are read differently."""
    remedy = (
        f"Nothing was changed. To train on from its weights, give init_from={begun.checkpoint} and another run_dir."
    )
    for name in data.settings.tasks.keys() & begun.tasks.keys():
        task, record = data.tasks[name], begun.tasks[name]
        if isinstance(task.spec.val, float) and not record["decided"]["held_out"]:
            raise task.error("val", f"{begun.checkpoint} needs its run's model/ folder, which says what was held out.")
        if "survey" not in record:
            continue
        then, now = Survey(**record["survey"]), task.survey
        if data.splits["train"][name].docs.has_content(then.fingerprint):
            before, after = _what_was_read(then, record["labels"]), _what_was_read(now, task.labels)
            if before != after:
                raise task.error(
                    "train",
                    "it is unchanged, but now gives other rows or labels than the run began with "
                    f"({now.rows:,} rows and {len(task.labels):,} labels, against {then.rows:,} and "
                    f"{len(record['labels']):,}), so the run cannot continue. {remedy}",
                )


def _what_was_read(survey: Survey, labels: list[str]) -> tuple[Any, ...]:
    means = [f"{mean:.9g}" for mean in survey.means]
    return survey.rows, survey.skipped, list(map(folded, labels)), sorted(survey.counts.values()), means


def continue_as_begun(module: MultiTaskModule, begun: Begun | None) -> None:
    """For the user's own Trainer, whose module and data were built before it was known that they resume a run."""
    data = module.data
    if begun is None or data.begun is not None:
        return
    data.begun = begun
    settings, built = with_begun_defaults(data.settings, begun), dict(data.tasks)
    if module.optimization.settings.lr == "auto" and settings.optim.lr != "auto":
        module.hparams["lr"] = module.optimization.lr = settings.optim.lr
    same_settings = (settings.data, settings.tasks) == (data.settings.data, data.settings.tasks)
    if not (same_settings and all(_has_decided(built[name], begun) for name in settings.tasks)):
        started = module.features if hasattr(module, "reducer") else None
        data.read(settings)
        for task in data.tasks.values():
            module.network.take_task(task)
        if others := {
            name: data.tasks[name] for name in settings.tasks if _needs_other_head(data.tasks[name], built[name])
        }:
            network = new_network(data.pretrained, others, module.seed, module.settings.model.dropout, data.init_from)
            for name in others:
                module.network.take_head(name, network)
        module.check(module.trainer, data)
        for feature in module.features:
            if started is not None and feature not in started:
                feature.start(module)


def _has_decided(task: Task, begun: Begun) -> bool:
    """Whether `task` has made each choice as the run did."""
    own = json.loads(json.dumps(asdict(task.decided) | {"metric": task.metric}))

    def agrees(then: Any, now: Any) -> bool:
        if isinstance(then, dict) and isinstance(now, dict) and then:
            return all(agrees(value, now[key]) for key, value in then.items() if key in now)
        return then is None or then == now or not (then or now)

    return agrees(begun.decided(task.name, task.spec.kind), own)


def _needs_other_head(task: Task, built: Task) -> bool:
    """Whether the head that was built for `built` does not suit `task`."""
    then, now = task.decided, built.decided
    return (
        task.outputs != built.outputs
        or bool(then.prototypes) != bool(now.prototypes)
        or then.pooling not in (None, now.pooling)
        or (then.pretrained_output is not None and then.pretrained_output != bool(now.pretrained_output))
    )
