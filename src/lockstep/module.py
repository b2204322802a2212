"""The `LightningModule`: one update per global batch, whatever the layout."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from lockstep.distributed import lightning_internals
from lockstep.distributed.allocator import explaining_out_of_memory
from lockstep.distributed.ranks import Ranks
from lockstep.distributed.reducer import Reducer, reducer_for
from lockstep.errors import InputError
from lockstep.feature import addon_features
from lockstep.model.encoder import Encoder
from lockstep.scoring import Scorer, Scores, ValScore, flatten, val_score
from lockstep.settings import (
    MODULE_KEYWORDS,
    Settings,
    keywords_of_unused_addons,
    module_arguments,
    module_settings,
    with_keywords_listed,
)
from lockstep.step.loss import StepLoss
from lockstep.step.optimizer import Optimization
from lockstep.storage import checkpoints
from lockstep.storage.checkpoints import begun_by, check_same_rows, continue_as_begun
from lockstep.storage.initial_weights import new_network
from lockstep.storage.manifest import SEEN
from lockstep.storage.saved_model import describe, network_from, save_model
from lockstep.tasks.base import higher_is_better
from lockstep.tasks.batch import Batch

if TYPE_CHECKING:
    from lockstep.datamodule import MultiTaskDataModule
    from lockstep.mixing import MicroBatch, Step


@with_keywords_listed(MODULE_KEYWORDS)
class MultiTaskModule(LightningModule):
    """One encoder with a head per task. Train it with `trainer.fit(model, datamodule=data)`.

    It logs `val/<task>/<score>`, their mean `val/score`, and `train/<task>/loss`. All ranks hold the same values.
    During training, validation leaves out the rows that a set shares with training, unless it has no others.

    Args:
        data: Gives the encoder, the tasks and the seed. `load_from_checkpoint` passes a saved description instead.
        lr: The peak learning rate. The default, "auto", suits the encoder's width and depth.
        optimizer_args: The optimizer's further arguments.
        settings: Any of those below. `optimizer` may also be the class itself, and `schedule` a function
            `(step, steps) -> share of lr`, in which both numbers count from the end of the warm-up.

    Attributes:
        network: The encoder and the heads.
        scores: Each set's scores in the latest validation or test.
        val_score: The latest `val/score`, with the loss that breaks a tie.
        next_parts: A callback may deal the rows of the next validation into parts: for each set, each row's part.
        part_scores: Each such part's `val/score` in the latest validation.
        seen_rows: For each validation set, the rows that it leaves out during training.
        observers: A callback may add functions that get each micro-batch of a validation or test, with its logits.
    """

    def __init__(
        self,
        data: MultiTaskDataModule | Mapping[str, bytes],
        lr: float | Literal["auto"] | None = None,
        *,
        optimizer_args: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> None:
        super().__init__()
        if lr is not None:
            settings["lr"] = lr
        arguments = settings | {"optimizer_args": optimizer_args}
        if not isinstance(data, Mapping):
            self.settings = module_settings(data.settings, arguments)
            self.network = new_network(
                data.pretrained, data.tasks, data.seed, self.settings.model.dropout, data.init_from
            )
            self.seed, self.features = data.seed, data.features
            self.network.seen = data.preparer.seen.file
        else:
            self.settings = module_settings(Settings(), arguments, saved=True)
            self.network, self.seed = network_from(data)
            self.features = []
        config = self.network.encoder.pretrained.config
        objects = {name: settings[name] for name in ("optimizer", "schedule") if callable(settings.get(name))}
        self.optimization = Optimization(self.settings.optim, config, **objects)
        self.save_hyperparameters(ignore="data")
        # All of them, as a checkpoint's plain values.
        self.hparams.update(module_arguments(self.settings), lr=self.optimization.lr)
        if not isinstance(data, Mapping):  # a saved lambda cannot be found again, and only training needs it
            self.optimization.check()

        self.features = [*self.features, *addon_features(self.settings, besides=self.features)]
        self.network.encoder.freeze(self.settings.model.freeze)
        for feature in self.features:
            feature.adapt(self.network, self.settings)
        if self.settings.model.gradient_checkpointing:
            self.network.encoder.checkpoint_gradients()

        self.scores: Scores = {}
        self.val_score: ValScore | None = None
        self.next_parts: dict[str, Any] = {}
        self.part_scores: list[float] = []
        self.seen_rows: dict[str, list[int]] = {}
        self.observers: list[Callable[[MicroBatch, Tensor], None]] = []
        self._validated_step: int | None = None
        self._description: Mapping[str, bytes] | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        if name == lightning_internals.CURRENT_HOOK:  # it is set 50 times in a step, and torch's checks are slow
            vars(self)[name] = value
        else:
            super().__setattr__(name, value)

    def forward(self, task: str, batch: Batch) -> Tensor:
        """The logits of one micro-batch."""
        return self.network(task, batch)

    # Training

    def on_fit_start(self) -> None:
        if not self.trainer.ckpt_path:
            self._record_texts(self.network.seen)
            feeds = self.data.splits["val"]
            self.seen_rows = {name: sorted(feed.shared) for name, feed in feeds.items() if len(feed.shared) < len(feed)}

    def _record_texts(self, before: bytes | None) -> None:
        """Add the data's texts to those that the weights have seen `before`."""
        self.network.seen, self._description = self.data.record_after(before), None

    def training_step(self, batch: Step, batch_idx: int) -> dict[str, Any]:
        """Run this rank's micro-batches. Each adds its summed loss, divided by the global batch's weight."""
        self._step = batch
        budget, missing = self.settings.data.max_tokens, self.reducer.missing_parts
        loss_of = StepLoss(self.network, batch, self.ranks, self.seed, budget, self.features, missing)
        with explaining_out_of_memory((micro_batch.data for micro_batch in batch), budget):
            loss = self.reducer.accumulate(batch, loss_of)
        return {"loss": loss, "task_losses": [loss_of.parts[micro_batch.part] for micro_batch in batch]}

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """The reducer has run the backward passes. Only a term that a subclass has added to the loss is left."""
        if loss.requires_grad:
            super().backward(loss, *args, **kwargs)
            self.reducer.average_gradients()

    def optimizer_zero_grad(self, *_: Any) -> None:
        """Lightning calls this after `training_step`, too late: the reducer has zeroed the gradients before it."""

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        loss_weight = max(self.network.tasks[name].spec.loss_weight for name in self._step.tasks)
        limit = (gradient_clip_val or 0.0) * loss_weight  # or clipping would undo the weight
        self.reducer.clip(optimizer, limit, gradient_clip_algorithm == "value", self._step.task)

    def configure_optimizers(self) -> Any:
        optimizer = self.reducer.build_optimizer()
        scheduler = self.optimization.scheduler(optimizer, self.data.total_steps(self.trainer))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    # Validation, test and prediction. Their batch has one step of each set.

    def on_validation_epoch_start(self) -> None:
        left_out = {name: set(rows) for name, rows in self.seen_rows.items() if self.trainer.state.fn == "fit"}
        self._boards, self.next_parts = self.scorer.boards(self.data.splits["val"], left_out, self.next_parts), {}

    def validation_step(self, batch: list[Step], batch_idx: int) -> None:
        for micro_batch, output in self.scorer.outputs(batch, to_score=True):
            self._boards[micro_batch.task].update(micro_batch, output.logits)
            for observe in self.observers:
                observe(micro_batch, output.logits.cpu().double())

    def on_validation_epoch_end(self) -> None:
        self._log_scores("val")
        if not self.trainer.sanity_checking:
            self._validated_step = self.global_step

    def on_validation_end(self) -> None:
        self.trainer.callback_metrics.pop("step", None)  # or `ModelCheckpoint` would name later files after it

    def on_test_epoch_start(self) -> None:
        self._boards = self.scorer.boards(self.data.splits["test"])

    test_step = validation_step

    def on_test_epoch_end(self) -> None:
        self._log_scores("test")

    def predict_step(self, batch: list[Step], batch_idx: int) -> list[dict[str, Any]]:
        """The results of a whole batch, in the input's order and the same on every rank, with `task` and `line`."""
        return self.scorer.predictions(batch)

    @property
    def scorer(self) -> Scorer:
        return Scorer(self.network, self.data.loading, self.ranks, missing_passes=self.reducer.missing_passes)

    def main_score(self, scores: Scores) -> ValScore | None:
        """The `val/score` that follows from each set's `scores`. Only the tasks that have steps count."""
        trained = [self.network.tasks[name] for each in self.data.plan().active for name in self.data.groups[each]]
        return val_score(scores, {task.name: (task.metric, higher_is_better(task)) for task in trained})

    def _log_scores(self, split: str) -> None:
        self.scores = {name: board.compute() for name, board in self._boards.items()}
        by_part = zip(*(board.part_scores for board in self._boards.values()), strict=True)
        of_parts = (self.main_score(dict(zip(self.scores, own, strict=True))) for own in by_part)
        self.part_scores = [found.score for found in of_parts if found]
        del self._boards
        self.val_score = self.main_score(self.scores)
        values = flatten(self.scores, split, self.val_score)
        if self.trainer.state.fn == "fit":
            values["step"] = self.global_step  # where loggers put these scores
        # The values are equal on all ranks, so their maximum is each one's own.
        dtype = torch.float32 if self.device.type == "mps" else torch.float64
        tensors = {key: torch.tensor(value, dtype=dtype, device=self.device) for key, value in values.items()}
        self.log_dict(tensors, sync_dist=True, reduce_fx="max")

    # Setting up

    @property
    def data(self) -> MultiTaskDataModule:
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        if not hasattr(data, "training_feeds"):
            raise InputError("Give the Trainer a MultiTaskDataModule, as in trainer.fit(model, datamodule=data).")
        return data

    @property
    def ranks(self) -> Ranks:
        return Ranks.of(self.trainer)

    def check(self, trainer: Trainer, data: MultiTaskDataModule) -> None:
        """Take the settings and features of `data`. Refuse what would break a guarantee, or do nothing."""
        from lockstep.callbacks.checks import check_trainer  # the callbacks are built on this class's parts

        self.settings = module_settings(data.settings, self.hparams, saved=True)
        brought = {type(feature) for feature in data.features}
        self.features = [*data.features, *(feature for feature in self.features if type(feature) not in brought)]
        for name in data.frozen & self.network.tasks.keys():
            self.network.freeze_head(name)
        check_trainer(trainer, data, self.network, reducer_for(trainer, self))

    def configure_callbacks(self) -> list[Callback]:
        """This is Lightning's first hook, so it runs before a callback copies the model or a checkpoint is loaded."""
        from lockstep.callbacks import TrainingLog

        self.check(self.trainer, self.data)
        if self.trainer.precision == "64-true":
            self.double()
        checkpoints.check_on_loading(self.trainer)
        lightning_internals.leave_buffers_unaveraged(self.trainer)
        return [] if lightning_internals.callbacks_of(self.trainer, TrainingLog) else [TrainingLog()]

    def setup(self, stage: str) -> None:
        self.to(self.trainer.strategy.root_device)
        self.reducer: Reducer = reducer_for(self.trainer, self)
        self.choose_kernels(self.network.encoder)
        for feature in self.features:
            self.reducer = feature.reducer(self) or self.reducer
        self.reducer.setup(training=stage == "fit")
        if stage == "fit":
            lightning_internals.skip_unused_step_hooks(self.trainer)
            self.train()
            for feature in self.features:
                feature.start(self)

    def choose_kernels(self, encoder: Encoder) -> None:
        """Make an encoder that is on its device run as the settings say."""
        model = self.settings.model
        if model.packed and encoder.kernel is None:
            encoder.pack(model.attention, model.compile)
        if not self.reducer.allows_extra_passes:
            encoder.by_length = False
        elif not self.settings.exact:  # its bits should depend on the processor as little as they can
            encoder.use_onednn_if_faster()
        for feature in self.features:
            feature.choose_kernels(self, encoder)

    def teardown(self, stage: str) -> None:
        for feature in self.features:
            feature.teardown()
        self.reducer.teardown()
        del self.reducer  # it holds the Trainer, which a copy of this module must not

    # Saving and resuming

    def whole_weights(self) -> dict[str, Tensor]:
        """The weights for `model/`. If the strategy shards them, all ranks must call it, and rank 0 gets them."""
        state = self.trainer.strategy.lightning_module_state_dict() if self._trainer else self.state_dict()
        weights = {name: state[f"network.{name}"].cpu() for name, _ in self.network.named_parameters()}
        for feature in self.features:
            weights = feature.saved_weights(self.network, weights)
        return weights

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to a folder that `lockstep.load` opens. Under ZeRO, all ranks must call it."""
        weights = self.whole_weights()
        if self._trainer is None or reducer_for(self.trainer, self).gets_whole_weights:
            save_model(self.network, weights, Path(path).expanduser(), self.seed, self.global_step)

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, trust_code: bool = False, **kwargs: Any) -> Self:
        """As in Lightning. Without `trust_code`, the checkpoint imports no code from its own folder or run."""
        arguments = checkpoints.checked_arguments(checkpoint_path, kwargs, trust_code)
        return super().load_from_checkpoint(checkpoint_path, *args, **arguments)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._description = self._description or describe(self.network, self.seed)
        checkpoint["hyper_parameters"]["data"] = self._description  # so `load_from_checkpoint` needs nothing else
        for name in keywords_of_unused_addons(self.settings):
            del checkpoint["hyper_parameters"][name]
        checkpoint["seen_val_rows"] = self.seen_rows  # all of a run's validations must count the same rows
        checkpoints.add_progress(checkpoint, self, validated=self._validated_step == self.global_step)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._trainer is None:
            self.to(next(iter(checkpoint["state_dict"].values())).dtype)
        elif self.trainer.state.fn == "fit":
            begun = self.data.begun or begun_by(checkpoint, Path(str(self.trainer.ckpt_path)))
            continue_as_begun(self, begun)
            check_same_rows(begun, self.data)
            self._record_texts(checkpoint.get("hyper_parameters", {}).get("data", {}).get(SEEN, self.network.seen))
            self.seen_rows = checkpoint.get("seen_val_rows", {})
            position = checkpoints.restore_progress(checkpoint, self)
            self._validated_step = position.step if position.validated else None
