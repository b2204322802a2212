"""Locks the run's folder, and fills it with the final scores."""

import logging
import os
import secrets
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
import yaml
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import EarlyStopping

from lockstep.callbacks.best_model import BestModel
from lockstep.callbacks.training_log import TrainingLog
from lockstep.callbacks.watchdog import Watchdog
from lockstep.distributed.lightning_internals import callbacks_of, required_callback
from lockstep.distributed.ranks import Ranks
from lockstep.errors import InputError
from lockstep.feature import Feature, ScoredRun
from lockstep.files import write_json, write_text
from lockstep.mixing import MicroBatch
from lockstep.score_table import ScoreTable
from lockstep.scoring import FinalOutput, Scorer, task_of
from lockstep.seeds import digest
from lockstep.storage import run_folder
from lockstep.storage.checkpoints import LAST, Begun, begun_by, continue_as_begun, description_in, load_checkpoint
from lockstep.storage.identity import DEFAULTS, Identity, differences, identity, in_todays_terms, with_defaults_listed
from lockstep.storage.manifest import description_at
from lockstep.storage.saved_model import load_network, save_task_states, saved_facts, weights_sha256

log = logging.getLogger(__name__)

SAMPLED_STEPS = 1000  # at which a policy and a schedule are compared


class RunFolder(Callback):
    """Refuses a folder that is in use or holds another run. After training, it scores `model/`.

    It needs a `BestModel` on the same folder. `metrics.json` is written last, and marks the run as finished.

    Args:
        run_dir: The folder, on a file system that all ranks share.
        identity: All that decides the result. The default is read from the data, the module and the `Trainer`.
        config: The text of `config.yaml`. The default lists `identity`.
    """

    def __init__(
        self, run_dir: str | os.PathLike[str], identity: Identity | None = None, config: str | None = None
    ) -> None:
        self.dir, self.identity, self.config = Path(run_dir), identity, config
        self._lock: ExitStack | None = None

    def claim(self, ranks: Ranks) -> bool:
        """Lock the folder, unless its run has finished. Returns whether it has. All ranks must call it."""
        self._lock = lock = ExitStack()
        if ranks.on_rank_zero(lambda: run_folder.claim(self.dir, self.identity or {}, lock)):
            return True
        if ranks.world_size > 1:
            self._check_shared(ranks)
        return False

    def _check_shared(self, ranks: Ranks) -> None:
        """It takes a new file, since a node that has been rank 0 may have the run's other files on its own disk."""
        probe = self.dir / ranks.on_rank_zero(lambda: run_folder.PROBE.format(secrets.token_hex(8)))
        ranks.on_rank_zero(probe.touch)
        sees = ranks.all_gather(probe.exists())

        def judge() -> None:
            probe.unlink()
            if not all(sees):
                raise InputError(
                    f"run_dir: ranks 0 and {sees.index(False)} see different folders at {self.dir}. "
                    "Use a shared file system."
                )

        ranks.on_rank_zero(judge)

    def release(self) -> None:
        if self._lock:
            self._lock.close()
        self._lock = None

    def setup(self, trainer: Trainer, module: Any, stage: str) -> None:
        if stage != "fit" or self._lock:
            return
        best_model = required_callback(trainer, BestModel, by=self)
        if self.identity is None:
            continue_as_begun(module, begun := begun_run(self.dir))
            then = in_todays_terms(begun.identity, module.settings.decisive()) if begun else {}
            if best_model.select == "auto" and "checkpoint.select" in then.get(DEFAULTS, ()):
                best_model.select = then["checkpoint.select"]  # a run keeps the defaults that it began with
            self.identity = _identity_under(trainer, module, best_model)
        if self.claim(Ranks.of(trainer)):
            raise InputError(f"The run in {self.dir} has finished. Choose another folder.")

    def on_fit_start(self, trainer: Trainer, module: Any) -> None:
        if (self.dir / LAST).exists() and not trainer.ckpt_path:
            raise InputError(
                f"{self.dir} holds an unfinished run. To continue it, pass ckpt_path={str(self.dir / LAST)!r}."
            )

        def write() -> None:
            listed = {key: value for key, value in (self.identity or {}).items() if key != DEFAULTS}
            write_text(self.dir / "config.yaml", self.config or yaml.safe_dump(listed))
            if saved_facts(self.dir / "model"):
                # A run that was killed near its end left what was fitted to its model, and not to new weights.
                save_task_states(module.network.tasks, self.dir / "model")

        Ranks.of(trainer).on_rank_zero(write)

    def on_save_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint["identity"] = self.identity

    def on_load_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        resumes = trainer.state.fn == "fit" and checkpoint.get("identity")
        if resumes and (found := differences(checkpoint["identity"], self.identity or {})):
            raise InputError(f"ckpt_path: its run differs in {found}. To start from its weights, use init_from.")

    def on_fit_end(self, trainer: Trainer, module: Any) -> None:
        ranks, data, folder, beat = Ranks.of(trainer), module.data, self.dir / "model", _heartbeat(trainer)
        beat("loading the saved model", True)
        # In float32 or better and with the plain kernel, as `evaluate`, `predict` and an exported model will run.
        network = ranks.on_every_rank(lambda: load_network(folder)).to(trainer.strategy.root_device)
        if module.settings.model.packed:
            network.encoder.pack()
        scorer = Scorer(network, data.loading, ranks, beat=beat)
        record, plan = required_callback(trainer, TrainingLog, by=self), data.plan(data.total_steps(trainer))
        metrics = {"step": ranks.on_rank_zero(lambda: (saved_facts(folder) or {})["step"])}
        run = ScoredRun(self.dir, metrics, scorer, data, plan, record.history, record.audit())
        _score(run, module.features)

        def write_model() -> None:
            save_task_states(network.tasks, folder)
            write_json(self.dir / "audit.json", run.audit)
            table = ScoreTable(metrics, network.tasks)
            table.show()
            table.show_details()

        ranks.on_rank_zero(write_model)
        outputs = ["The model", "the scores"]
        for feature in module.features:
            beat(f"finishing the run, in {type(feature).__name__}", True)
            outputs += filter(None, [feature.finish(run)])

        def mark_as_finished() -> None:
            write_json(self.dir / "metrics.json", metrics)
            log.info(f"{', '.join(outputs[:-1])} and {outputs[-1]} are in {self.dir}")
            log.info(f"SHA-256 of the weights: {weights_sha256(dict(network.named_parameters()))}")

        ranks.on_rank_zero(mark_as_finished)

    def teardown(self, *_: Any, **__: Any) -> None:
        self.release()

    def on_exception(self, *_: Any) -> None:
        self.release()


def _score(run: ScoredRun, features: Sequence[Feature]) -> None:
    """Add the saved model's scores to `run.metrics`, and then the sections of the `features`."""

    def observe(split: str, micro_batch: MicroBatch, output: FinalOutput) -> None:
        for feature in features:
            if type(feature).observe is Feature.observe:  # or all logits would be copied from the device for nothing
                continue
            feature.observe(split, run.scorer.network.tasks[task_of(micro_batch.task)], micro_batch, output.logits)

    observers = [observer for feature in features for observer in feature.before_scoring(run)]
    run.metrics.update(run.scorer.scores(run.splits, [*observers, observe]))
    for feature in features:
        run.metrics.update(feature.after_scoring(run))


def begun_run(run_dir: Path, ckpt_path: Path | None = None) -> Begun | None:
    """The run in `run_dir` if that has saved any work, or else the run of `ckpt_path`, if there is one."""
    if identity := run_folder.begun_identity(run_dir):
        last = run_dir / LAST
        with suppress(InputError, ValueError, KeyError):  # the checkpoint has a copy
            if description := description_at(run_dir / "model"):
                return Begun.of(identity, description, last)
        return Begun.of(identity, description_in(load_checkpoint(last), last) if last.exists() else {}, last)
    return begun_by(load_checkpoint(ckpt_path), ckpt_path) if ckpt_path else None


def _heartbeat(trainer: Trainer) -> Callable[..., None]:
    """A function that tells any `Watchdog` what is being done, and whether that may be slow."""

    def beat(doing: str, slow: bool = False) -> None:
        for watchdog in callbacks_of(trainer, Watchdog):
            watchdog.timer.beat(doing, slow)

    return beat


def _identity_under(trainer: Trainer, module: Any, best_model: BestModel) -> Identity:
    """The identity of a run under a user's own `Trainer`, which with its callbacks gives the rest of the settings."""
    data, steps = module.data, module.data.total_steps(trainer)
    sections: dict[str, Any] = {"checkpoint": {"select": best_model.select}}
    sections["trainer"] = {"tf32": torch.get_float32_matmul_precision() != "highest"}
    found = identity(module.settings.changed(**sections), module, data)
    for key in found:
        section, _, name = key.partition(".")
        if section == "trainer" and hasattr(trainer, name):
            found[key] = getattr(trainer, name)
    for stopper in callbacks_of(trainer, EarlyStopping):
        found |= {f"early_stopping.{name}": getattr(stopper, name) for name in ("monitor", "patience", "min_delta")}
    found |= {"steps": steps, "clipping by value": trainer.gradient_clip_algorithm == "value"}

    # A policy or a schedule may be a lambda, or an object with arguments, so its name is not enough.
    plan, sample = data.plan(steps), range(0, steps, steps // SAMPLED_STEPS + 1)
    found["content of the mix"] = digest([[round(share, 9) for share in plan.shares(step)] for step in sample])
    found["content of the schedule"] = digest([round(module.optimization.share(step, steps), 9) for step in sample])
    return with_defaults_listed(found, module, data)
