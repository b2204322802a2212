"""Locks the run's folder, and fills it with the final scores and the report."""

import json
import logging
import os
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch import Callback, Trainer

from lockstep.callbacks.best_model import BestModel
from lockstep.callbacks.peers import find_all, require
from lockstep.callbacks.training_log import TrainingLog
from lockstep.callbacks.watchdog import Watchdog
from lockstep.distributed.ranks import Ranks
from lockstep.errors import InputError
from lockstep.evaluation.calibration import calibrate, save_calibrations
from lockstep.evaluation.selection import Scores, task_of
from lockstep.files import write_json, write_text
from lockstep.model.network import Network
from lockstep.report.findings import examine
from lockstep.report.page import write_report
from lockstep.storage import run_folder
from lockstep.storage.checkpoints import LAST
from lockstep.storage.saved_model import load_network, saved_facts, weights_sha256
from lockstep.terminal import show_changes, show_scores

log = logging.getLogger(__name__)


class RunFolder(Callback):
    """Refuses a folder that is in use or holds another run. After training, it calibrates and scores `model/`.

    It needs a `BestModel` on the same folder. `metrics.json` is written last, and marks the run as finished.

    Args:
        run_dir: The folder, on a file system that all ranks share.
        identity: All that decides the result. The default is the data's fingerprints and the model's arguments.
        config: The text of `config.yaml`. The default lists `identity`.
    """

    def __init__(
        self, run_dir: str | os.PathLike[str], identity: dict[str, Any] | None = None, config: str | None = None
    ) -> None:
        self.dir, self.identity, self.config = Path(run_dir), identity, config
        self._lock: ExitStack | None = None

    def claim(self, ranks: Ranks) -> bool:
        """Lock the folder, unless its run has finished. Returns whether it has. All ranks must call it."""
        self._lock = lock = ExitStack()
        if ranks.on_rank_zero(lambda: run_folder.claim(self.dir, self.identity or {}, lock)):
            return True

        def check_shared() -> None:
            if not (self.dir / run_folder.RECORD).exists():
                raise InputError(f"run_dir: {self.dir} is not the folder that rank 0 sees. Use a shared file system.")

        ranks.on_every_rank(check_shared)
        return False

    def release(self) -> None:
        if self._lock:
            self._lock.close()
        self._lock = None

    def setup(self, trainer: Trainer, module: Any, stage: str) -> None:
        if stage != "fit" or self._lock:
            return
        require(trainer, BestModel, by=self)
        self.identity = self.identity or _identity(trainer, module)
        if self.claim(Ranks.of(trainer)):
            raise InputError(f"The run in {self.dir} has finished. Choose another folder.")

    def on_fit_start(self, trainer: Trainer, module: Any) -> None:
        if (self.dir / LAST).exists() and not trainer.ckpt_path:
            raise InputError(
                f"{self.dir} holds an unfinished run. To continue it, pass ckpt_path={str(self.dir / LAST)!r}."
            )

        def write() -> None:
            write_text(self.dir / "config.yaml", self.config or yaml.safe_dump(self.identity))
            if saved_facts(self.dir / "model"):
                # A run that was killed after calibrating left a calibration, which would not fit new weights.
                save_calibrations(module.network.tasks, self.dir / "model")

        Ranks.of(trainer).on_rank_zero(write)

    def on_save_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint["identity"] = self.identity

    def on_fit_end(self, trainer: Trainer, module: Any) -> None:
        ranks, data, folder = Ranks.of(trainer), module.data, self.dir / "model"
        timers = [watchdog.timer for watchdog in find_all(trainer, Watchdog)]

        def beat(doing: str, slow: bool = False) -> None:
            for timer in timers:
                timer.beat(doing, slow)

        beat("loading the saved model", slow=True)
        # In float32 or better and with the plain kernel, as `evaluate`, `predict` and an exported model will run.
        network = ranks.on_every_rank(lambda: load_network(folder)).to(trainer.strategy.root_device)
        if module.hparams["packed"]:
            network.encoder.pack()
        splits = {split: data.splits[split] for split in ("val", "test")}
        to_calibrate = {key: feed for key, feed in splits["val"].items() if task_of(key) not in data.kept}
        calibrate(network, to_calibrate, data.own_loading(), ranks, beat)
        scores, findings = examine(network, splits, data.own_loading(), "32-true", ranks, beat)
        before = _scores_before(data, network, ranks, beat) if data.kept else {}
        beat("writing the report", slow=True)

        def write() -> None:
            record, plan = require(trainer, TrainingLog, by=self), data.plan(data.total_steps(trainer))
            metrics = {"step": (saved_facts(folder) or {})["step"], **scores}
            save_calibrations(network.tasks, folder)
            write_json(self.dir / "audit.json", record.audit())
            write_report(self.dir, metrics, record.history, record.audit(), plan, data.splits, findings)
            if data.kept:
                write_json(self.dir / "before.json", before)
            write_json(self.dir / "metrics.json", metrics)
            show_scores(metrics)
            if data.kept:
                show_changes(before, scores["val"], {name: task.metric for name, task in network.tasks.items()})
            log.info(f"The model, the scores and report.html are in {self.dir}")
            log.info(f"SHA-256 of the weights: {weights_sha256(dict(network.named_parameters()))}")

        ranks.on_rank_zero(write)

    def teardown(self, *_: Any, **__: Any) -> None:
        self.release()

    def on_exception(self, *_: Any) -> None:
        self.release()


def _scores_before(data: Any, network: Network, ranks: Ranks, beat: Callable[[str], None]) -> Scores:
    """The earlier model's scores, on the validation sets of those tasks that it had with the same labels."""
    earlier = ranks.on_every_rank(lambda: load_network(data.init_from)).to(network.device)
    earlier.encoder.pack()
    same = {name for name, task in network.tasks.items() if name in earlier.tasks and task.is_like(earlier.tasks[name])}
    sets = {key: feed for key, feed in data.splits["val"].items() if task_of(key) in same}
    return examine(earlier, {"val": sets}, data.own_loading(), "32-true", ranks, beat)[0]["val"]


def _identity(trainer: Trainer, module: Any) -> dict[str, Any]:
    data = module.data
    deciding = ["lr", "optimizer", "optimizer_args", "schedule", "warmup", "weight_decay", "head_lr_factor", "dropout"]
    deciding += ["freeze", "lora_rank", "lora_alpha", "protection_weight"]
    identity = module.fingerprints(data) | {key: module.hparams[key] for key in deciding}
    identity |= {"seed": data.seed, "batch_size": data.loading.batch_size, "exact": data.loading.exact}
    identity |= {"steps": data.total_steps(trainer), "gradient_clip_val": trainer.gradient_clip_val}
    return json.loads(json.dumps(identity))  # as it will be read back from `provenance.json`
