"""The `LightningModule`: one update per global batch, whatever the layout."""

from collections.abc import Iterable
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.optim import Optimizer

from lockstep.distributed.ranks import Ranks
from lockstep.distributed.zero import ZeroStrategy
from lockstep.mixing import MicroBatch
from lockstep.model.network import Network
from lockstep.model.optimizer import adamw, schedule
from lockstep.model.scoring import Scoreboard, Scores, task_of
from lockstep.seeds import seed_for
from lockstep.settings import Settings


class MultiTaskModule(LightningModule):
    def __init__(self, network: Network, settings: Settings, ranks: Ranks, val_sets: Iterable[str]) -> None:
        super().__init__()
        self.network, self.settings, self.ranks, self.val_sets = network, settings, ranks, list(val_sets)
        self.scores: Scores = {}  # of the latest validation
        self.rate = 0.0  # the encoder's, at the latest step
        # DeepSpeed clips, and gives idle heads zero gradients, by itself.
        deepspeed = settings.strategy.name == "deepspeed"
        self._idle = {task: [] if deepspeed else network.idle_parameters(task) for task in network.tasks}
        self._clip = 0.0  # the most that this step's gradient norm may be; 0 is no limit

    def configure_optimizers(self) -> Optimizer:
        fused = self.settings.optim.fused
        if fused == "auto":
            fused = self.ranks.device.type == "cpu"
        # In fp16 a fused optimizer unscales the gradients itself, too late for clipping.
        return adamw(self.network, self.settings.optim, fused and self.settings.trainer.precision != "16-mixed")

    def on_train_batch_start(self, batch: MicroBatch, batch_idx: int) -> None:
        share = schedule(batch.step, self.trainer.max_steps, self.settings.optim.warmup)
        self.rate = self.settings.optim.lr * share
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = group["peak_lr"] * share
        # The limit follows the task's weight, or clipping would undo it.
        clip = (self.settings.trainer.gradient_clip_val or 0.0) * self.network.tasks[batch.task].spec.loss_weight
        if isinstance(self.trainer.strategy, ZeroStrategy):
            self.trainer.strategy.clip_at(clip)
        else:
            self._clip = clip
        device = self.ranks.device
        generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        generator.manual_seed(seed_for(self.settings.seed, "dropout", batch.step, batch.part, self.ranks.rank))

    def training_step(self, batch: MicroBatch, batch_idx: int) -> dict[str, Tensor]:
        task = self.network.tasks[batch.task]
        loss = task.loss(self.network(batch.task, batch.data), batch.data) * batch.scale
        total = loss * task.spec.loss_weight
        if idle := self._idle[batch.task]:  # a zero gradient rather than none, as under DeepSpeed
            total = total + 0 * torch.cat([parameter.view(-1)[:1] for parameter in idle]).sum()
        return {"loss": total, "task_loss": loss.detach()}

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        # Lightning's own clipping refuses a fused optimizer under mixed precision.
        if self._clip:
            torch.nn.utils.clip_grad_norm_(self.parameters(), self._clip, foreach=True)

    def on_validation_epoch_start(self) -> None:
        self._scoreboard = Scoreboard(self.network.tasks, self.val_sets, self.ranks)

    def validation_step(self, batch: MicroBatch, *_: Any) -> None:
        self._scoreboard.update(batch, self.network(task_of(batch.task), batch.data))

    def on_validation_epoch_end(self) -> None:
        self.scores = self._scoreboard.compute()
        flat = flatten(self.scores).items()
        self.trainer.callback_metrics.update({key: torch.tensor(value, dtype=torch.float64) for key, value in flat})


def flatten(scores: Scores) -> dict[str, float]:
    """Validation scores under the names that loggers and callbacks see, such as `val/intent/accuracy`."""
    return {
        f"val/{name}/{key}": value
        for name, values in scores.items()
        for key, value in values.items()
        if value is not None
    }
