"""The `LightningModule`: one update per global batch, whatever the layout."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from lockstep.callbacks import TrainingLog
from lockstep.callbacks.checks import check_trainer
from lockstep.callbacks.peers import find_all
from lockstep.data.budget import forward_passes
from lockstep.data.loading import Loading, Step
from lockstep.datamodule import MultiTaskDataModule
from lockstep.defaults import HIDDEN, LORA_ALPHA, PROTECTION_WEIGHT
from lockstep.distributed import lightning_internals
from lockstep.distributed.backward import accumulate, accumulate_exactly, zero_gradients
from lockstep.distributed.exact import reproducible_kernels, sparse_gradients
from lockstep.distributed.ranks import Ranks
from lockstep.distributed.zero import ZeroStrategy
from lockstep.errors import InputError
from lockstep.evaluation.scoreboard import Scoreboard, flatten
from lockstep.evaluation.selection import Scores, Selection, selection_score, task_of
from lockstep.features import lora as adapting
from lockstep.features.protection import Protection
from lockstep.imports import import_path
from lockstep.mixing import MicroBatch
from lockstep.model.inference import infer
from lockstep.step.gradients import clip_gradients, fill_with_zeros
from lockstep.step.loss import StepLoss
from lockstep.step.optimizer import Optimization, Schedule
from lockstep.storage import checkpoints
from lockstep.storage.building import describe, network_from, new_network, save_model
from lockstep.storage.saved_model import weights_digest
from lockstep.tasks.batch import Batch
from lockstep.terminal import silenced

log = logging.getLogger(__name__)


class MultiTaskModule(LightningModule):
    """One encoder with a head per task. Train it with `trainer.fit(model, datamodule=data)`.

    It logs `val/<task>/<score>`, their mean `val/score`, and `train/<task>/loss`. All ranks hold the same values.
    The Trainer's `gradient_clip_val` is multiplied by the task's `loss_weight`.

    Args:
        data: Gives the encoder, the tasks and the seed. `load_from_checkpoint` passes a saved description instead.
        lr: The peak learning rate.
        optimizer: A subclass of `torch.optim.Optimizer`, or its import path.
        optimizer_args: Its further arguments. Adam and AdamW get `eps=1e-7` unless these say otherwise.
        schedule: "linear", "cosine", "constant", or a function `(step, steps) -> share of lr` or its import path.
            Both numbers count from the end of the warm-up.
        warmup: The share of the steps in which the rate rises to its peak.
        weight_decay: For all weights but biases and norms.
        head_lr_factor: Newly initialised layers and adapters get this many times the rate.
        fused: Whether to use the optimizer's fused kernel, if it has one. "auto" does so on the CPU.
        dropout: One value for every dropout. None keeps the encoder's own, and "hidden" does so except in attention
            and in the default heads, which get none.
        packed: Run without padding, where the encoder's family allows it.
        attention: The kernel for packed input. "flash" needs a GPU and 16 bits.
        compile: The mode of `torch.compile` for the encoder's layers, or None.
        gradient_checkpointing: Recompute activations in the backward pass, to save memory.
        freeze: True trains only the heads. A number freezes the embeddings and that many of the lower layers.
        lora_rank: Train adapters of this rank in place of the encoder's weights. `save` merges them in.
        lora_alpha: An adapter's output is multiplied by `lora_alpha / lora_rank`.
        protection_weight: How firmly the tasks that `data` keeps are held to the earlier model's logits.

    Attributes:
        network: The encoder and the heads.
        scores: Each set's scores in the latest validation or test.
        selection: The latest `val/score`, with the loss that breaks a tie.
    """

    def __init__(
        self,
        data: MultiTaskDataModule | Mapping[str, bytes],
        lr: float = 1e-4,
        *,
        optimizer: str | type[Optimizer] = "torch.optim.AdamW",
        optimizer_args: Mapping[str, Any] | None = None,
        schedule: str | Schedule = "linear",
        warmup: float = 0.1,
        weight_decay: float = 0.01,
        head_lr_factor: float = 30.0,
        fused: bool | Literal["auto"] = "auto",
        dropout: float | Literal["hidden"] | None = HIDDEN,
        packed: bool = True,
        attention: Literal["grouped", "flash"] = "grouped",
        compile: Literal["default", "reduce-overhead"] | None = None,
        gradient_checkpointing: bool = False,
        freeze: bool | int = False,
        lora_rank: int | None = None,
        lora_alpha: float = LORA_ALPHA,
        protection_weight: float = PROTECTION_WEIGHT,
    ) -> None:
        super().__init__()
        self.save_hyperparameters(ignore="data")
        arguments = dict(optimizer_args or {})
        # A checkpoint may hold only plain values.
        self.hparams.update(optimizer=import_path(optimizer), schedule=import_path(schedule), optimizer_args=arguments)
        self.optimization = Optimization(optimizer, lr, head_lr_factor, weight_decay, warmup, schedule, arguments)
        if isinstance(data, MultiTaskDataModule):
            self.optimization.check()
            self.network = new_network(data.pretrained, data.tasks, data.seed, dropout, data.init_from)
            self.seed = data.seed
        else:
            self.network, self.seed = network_from(data)
        adapting.freeze(self.network.encoder, freeze)
        if lora_rank:
            adapting.add_adapters(self.network.encoder, lora_rank, lora_alpha, self.seed)
        if gradient_checkpointing:
            self.network.encoder.checkpoint_gradients()
        self.scores: Scores = {}
        self.selection: Selection | None = None
        self._validated_step: int | None = None
        self._description: Mapping[str, bytes] | None = None
        self._pinned: ExitStack | None = None

    def forward(self, task: str, batch: Batch) -> Tensor:
        """The logits of one micro-batch."""
        return self.network(task, batch)

    # Setting up

    @property
    def data(self) -> MultiTaskDataModule:
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        if not isinstance(data, MultiTaskDataModule):
            raise InputError("Give the Trainer a MultiTaskDataModule, as in trainer.fit(model, datamodule=data).")
        return data

    @property
    def ranks(self) -> Ranks:
        return Ranks.of(self.trainer)

    def check(self, trainer: Trainer, data: MultiTaskDataModule) -> None:
        """Refuse a Trainer option or a callback that would break a guarantee, or do nothing."""
        for name in data.kept.keys() & self.network.tasks.keys():
            self.network.freeze_head(name)
        check_trainer(trainer, data, self.network, self.optimization, self.hparams["compile"])

    def fingerprints(self, data: MultiTaskDataModule) -> dict[str, Any]:
        """Hashes of the tokenizer, the encoder's weights and each set of rows. Call it before training."""
        return data.fingerprints() | {"content of the encoder": weights_digest(self.network.encoder)}

    def configure_callbacks(self) -> list[Callback]:
        """This is Lightning's first hook, so it runs before a callback copies the model or a checkpoint is loaded."""
        self.check(self.trainer, self.data)
        if self.trainer.precision == "64-true":
            self.double()
        checkpoints.check_on_loading(self.trainer)
        lightning_internals.leave_buffers_unaveraged(self.trainer)
        return [] if find_all(self.trainer, TrainingLog) else [TrainingLog()]

    def setup(self, stage: str) -> None:
        device, encoder = self.trainer.strategy.root_device, self.network.encoder
        self._loading: Loading = self.data.own_loading()
        lightning_internals.find_unused_parameters(self.trainer)
        lightning_internals.allow_ddps_side_stream()
        self.to(device)
        self._protection = self._protect_kept_tasks() if stage == "fit" else None
        for each in [encoder, *([self._protection.earlier.encoder] if self._protection else [])]:
            if self.hparams["packed"] and each.kernel is None:
                each.pack(self.hparams["attention"], self.hparams["compile"])
            each.by_length &= not self._shards_weights
        gap = encoder.keyed_dropout_gap() if stage == "fit" else None
        if gap and not self._loading.exact:
            log.warning(f"dropout masks depend on the layout here: {gap}")
        if self._loading.exact:
            self._pinned = ExitStack()
            threads = self._pinned.enter_context(reproducible_kernels(device.type == "cuda"))
            self._pinned.enter_context(sparse_gradients(encoder.model.get_input_embeddings()))
            # Each piece runs on one core, so several can run at once. Not so if they share the global generator.
            self._threads = threads if device.type == "cpu" and not gap else 1
        if stage == "fit":
            self.train()

    def _protect_kept_tasks(self) -> Protection | None:
        """The earlier model is no submodule, so no strategy wraps it and no checkpoint holds it."""
        data, weight = self.data, self.hparams["protection_weight"]
        if not (data.kept and weight and self.hparams["freeze"] is not True):
            return None
        with silenced():
            earlier = new_network(data.pretrained, data.kept, self.seed, self.hparams["dropout"], data.init_from)
        plan = data.plan(data.total_steps(self.trainer))
        rehearsed = {name for name, steps in plan.counts(plan.steps).items() if steps}
        return Protection(earlier.to(next(self.parameters())).requires_grad_(False), weight, rehearsed)

    def teardown(self, stage: str) -> None:
        if self._pinned:
            self._pinned.close()
        self._pinned = None

    def configure_optimizers(self) -> Any:
        fused = self.device.type == "cpu" if self.hparams["fused"] == "auto" else self.hparams["fused"]
        # In fp16 a fused optimizer unscales the gradients itself, too late for clipping.
        optimizer = self.optimization.build(self.network, fused and self.trainer.precision != "16-mixed")
        scheduler = self.optimization.scheduler(optimizer, self.data.total_steps(self.trainer))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    # Training

    def training_step(self, batch: Step, batch_idx: int) -> dict[str, Any]:
        """Run this rank's micro-batches. Each adds its summed loss, divided by the global batch's weight."""
        zero_gradients(self.trainer, keep=self.network.encoder.graphed)
        self._task = batch.task
        self._loss_weight = max(self.network.tasks[name].spec.loss_weight for name in batch.tasks)
        budget = None if self._shards_weights else self._loading.micro_batch_tokens
        loss_of = StepLoss(self.network, batch, self.ranks, self.seed, budget, self._protection)
        micro_batches, pieces = list(batch), self._loading.exact
        micro_batches += [micro_batches[-1]._replace(scale=0.0)] * self._passes_missing(len(batch))
        loss_of.look_ahead(micro_batches, hold_first=not pieces)
        if pieces:
            losses = [[partial(loss_of, micro) for micro in piece] for piece in batch.pieces]
            accumulate_exactly(self.trainer, losses, pieces, self._threads)
            # The gradients are set, so Lightning's own backward pass is given nothing to do.
            values = [loss for part in loss_of.parts.values() for loss in part.values()]
            loss = (torch.stack(values).sum() * self.trainer.world_size).requires_grad_()
        else:
            loss = accumulate(self.trainer, [partial(loss_of, micro) for micro in micro_batches])
        return {"loss": loss, "task_losses": [loss_of.parts[micro.part] for micro in batch]}

    def optimizer_zero_grad(self, *_: Any) -> None:
        """Lightning calls this after `training_step`, when the gradients of the earlier micro-batches are in."""

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        limit = (gradient_clip_val or 0.0) * self._loss_weight  # or clipping would undo the weight
        if isinstance(self.trainer.strategy, ZeroStrategy):
            return self.trainer.strategy.clip_at(limit)
        clip_gradients(optimizer, limit, by_value=gradient_clip_algorithm == "value")
        fill_with_zeros(self.network.idle_parameters(self._task))

    @property
    def _shards_weights(self) -> bool:
        """ZeRO-3 communicates in each pass of the encoder, so no rank may add passes of its own."""
        return getattr(self.trainer.strategy, "stage", 0) == 3

    def _passes_missing(self, passes: int) -> int:
        """DeepSpeed communicates in every pass, so a rank must run as many as the busiest one."""
        return self.ranks.all_reduce_max(passes) - passes if isinstance(self.trainer.strategy, ZeroStrategy) else 0

    # Evaluation and prediction

    def _infer(self, steps: list[Step]) -> Iterator[tuple[MicroBatch, Tensor]]:
        budget = self._loading.micro_batch_tokens
        for step in steps:
            passes = [data for micro in step for data in forward_passes(micro.data, budget)]
            missing = self._passes_missing(len(passes))
            yield from infer(self.network, step, max_tokens=budget)
            for _ in range(missing):
                # As `infer` calls it: ZeRO-3 hooks a collective to each module's call, so all ranks must make the same.
                self.network.forward_each([(task_of(step.task), passes[-1].to(self.device))])

    def _start_scoring(self, split: str) -> None:
        sets, exact, size = self.data.splits[split], bool(self._loading.exact), self._loading.batch_size
        self._board = Scoreboard(self.network.tasks, sets, self.ranks, exact, batch_size=size)

    def _score(self, batch: list[Step], batch_idx: int) -> None:
        for micro, logits in self._infer(batch):
            self._board.update(micro, logits)

    def _log_scores(self, split: str) -> None:
        self.scores = self._board.compute()
        del self._board
        tasks = (self.network.tasks[name] for host in self.data.plan().active for name in self.data.groups[host])
        self.selection = selection_score(self.scores, {t.name: (t.metric, t.higher_is_better) for t in tasks})
        values = flatten(self.scores, split) | ({f"{split}/score": self.selection.score} if self.selection else {})
        if self.trainer.state.fn == "fit":
            values["step"] = self.global_step  # where loggers put these scores
        # The values are equal on all ranks, so their maximum is each one's own.
        dtype = torch.float32 if self.device.type == "mps" else torch.float64
        tensors = {key: torch.tensor(value, dtype=dtype, device=self.device) for key, value in values.items()}
        self.log_dict(tensors, sync_dist=True, reduce_fx="max")

    def on_validation_epoch_start(self) -> None:
        self._start_scoring("val")

    def validation_step(self, batch: list[Step], batch_idx: int) -> None:
        self._score(batch, batch_idx)

    def on_validation_epoch_end(self) -> None:
        self._log_scores("val")
        if not self.trainer.sanity_checking:
            self._validated_step = self.global_step

    def on_validation_end(self) -> None:
        self.trainer.callback_metrics.pop("step", None)  # or `ModelCheckpoint` would name later files after it

    def on_test_epoch_start(self) -> None:
        self._start_scoring("test")

    def test_step(self, batch: list[Step], batch_idx: int) -> None:
        self._score(batch, batch_idx)

    def on_test_epoch_end(self) -> None:
        self._log_scores("test")

    def predict_step(self, batch: list[Step], batch_idx: int) -> list[dict[str, Any]]:
        """The results of a whole batch, in the input's order and the same on every rank, with `task` and `line`."""
        results = {}
        for micro, logits in self._infer(batch):
            decoded = self.network.tasks[task_of(micro.task)].decode(logits, micro.data)
            for row, example, result in zip(micro.ids, micro.data.examples, decoded, strict=False):
                results[micro.step, row, example.first_window] = {"task": micro.task, "line": example.line} | result
        everyone = {key: result for part in self.ranks.all_gather(results) for key, result in part.items()}
        return [everyone[key] for key in sorted(everyone)]

    # Saving and resuming

    def whole_weights(self) -> dict[str, Tensor]:
        """The network's weights by name, adapters merged. Under ZeRO all ranks must call it, and rank 0 gets them."""
        state = self.trainer.strategy.lightning_module_state_dict() if self._trainer else self.state_dict()
        weights = {name: state[f"network.{name}"].cpu() for name, _ in self.network.named_parameters()}
        return adapting.merged(self.network, weights)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to a folder that `lockstep.load` opens. Under ZeRO, all ranks must call it."""
        weights = self.whole_weights()
        if not (self._trainer and isinstance(self.trainer.strategy, ZeroStrategy) and self.global_rank):
            save_model(self.network, weights, Path(path).expanduser(), self.seed, self.global_step)

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, trust_code: bool = False, **kwargs: Any) -> Self:
        """As in Lightning. Without `trust_code`, the checkpoint imports no code from its own folder or run."""
        checkpoints.check_code(checkpoint_path, kwargs, trust_code)
        plain = {} if trust_code else {"_instantiator": None}  # LightningCLI's would import what the file names
        return super().load_from_checkpoint(checkpoint_path, *args, **plain | kwargs)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._description = self._description or describe(self.network, self.seed)
        checkpoint["hyper_parameters"]["data"] = self._description  # so `load_from_checkpoint` needs nothing else
        position = lightning_internals.position_of(self.trainer, self._validated_step == self.global_step)
        checkpoint |= {"format": checkpoints.FORMAT, "position": position._asdict()}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._trainer is None:
            self.to(next(iter(checkpoint["state_dict"].values())).dtype)
        elif self.trainer.state.fn == "fit":
            if checkpoint["format"] == 1:
                checkpoints.upgrade_format_1(checkpoint, self)
            position = lightning_internals.Position(**checkpoint["position"])
            self._validated_step = position.step if position.validated else None
            checkpoint.pop("loops", None)
            lightning_internals.resume_at(self.trainer, position)
