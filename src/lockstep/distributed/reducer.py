"""A reducer adds up a step's gradients over micro-batches and ranks, and clips them. The module never asks which."""

from __future__ import annotations

import logging
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy
from torch import Tensor, nn
from torch.optim import Optimizer

from lockstep.distributed import lightning_internals
from lockstep.distributed.allocator import trimming_heap
from lockstep.internals import avoid_embedding_race
from lockstep.model.encoder import LAYERS_PER_STAGE

if TYPE_CHECKING:
    from lockstep.datamodule import MultiTaskDataModule
    from lockstep.mixing import MicroBatch, Step
    from lockstep.module import MultiTaskModule
    from lockstep.step.loss import StepLoss

log = logging.getLogger(__name__)

AfterStage = Callable[[int], None] | None  # is given the number of a stage, once its gradients are all added


def reducer_for(trainer: Trainer, module: MultiTaskModule) -> Reducer:
    """The first of these that applies, or else the base class."""
    applies = {
        "lockstep.distributed.zero:ZeroReducer": isinstance(trainer.strategy, DeepSpeedStrategy),
        "lockstep.distributed.exact:ExactReducer": module.settings.exact,
    }
    for path in applies:
        if applies[path]:
            return pkgutil.resolve_name(path)(trainer, module)
    return Reducer(trainer, module)


class Reducer:
    """For one process, and for the strategy `ddp`, whose ranks add up their gradients in a step's last backward pass.

    It takes the place of torch's DDP, which would make the host wait in each step to learn which heads sat out. Here
    every weight that trains has a gradient in every step, which is zero if the step did not use it.

    Attributes:
        allows_extra_passes: Whether a rank may run the encoder more often than the others do.
        gets_whole_weights: Whether the strategy's state dict holds the weights on this rank.
    """

    allows_extra_passes = True
    gets_whole_weights = True

    def __init__(self, trainer: Trainer, module: MultiTaskModule) -> None:
        self.trainer, self.module = trainer, module
        self._flat_gradients: FlatGradients | None = None

    def missing_parts(self, passes: int) -> int:
        """As `missing_passes`, for the passes that one micro-batch of a long example takes in training."""
        return 0 if self.allows_extra_passes else self.missing_passes(passes)

    def problems(self, data: MultiTaskDataModule) -> Iterator[str]:
        """A message for each setting or callback that this reducer cannot work with."""
        return iter(())

    def setup(self, training: bool) -> None:
        """The network is on its device, and has no optimizer yet."""
        lightning_internals.leave_out_ddp(self.trainer)
        if training:
            self.check_dropout()
            if self.module.device.type == "cuda":
                avoid_embedding_race(self.module.network)

    def check_dropout(self) -> None:
        if gap := self.module.network.encoder.keyed_dropout_gap():
            log.warning(f"dropout masks depend on the layout here: {gap}")

    def teardown(self) -> None:
        """Undo what the reducer did to the process and to the weights."""
        if self._flat_gradients:
            self._flat_gradients.remove_hooks()

    def build_optimizer(self) -> Optimizer:
        module = self.module
        fused = module.optimization.is_fused(module.device, self.trainer.precision)
        return module.optimization.build(module.network, module.features, fused)

    def missing_passes(self, passes: int) -> int:
        """How many dummy passes a rank must add to its own `passes`. All ranks call it."""
        return 0

    def accumulate(self, step: Step, loss_of: StepLoss) -> Tensor:
        """Give each weight the gradient of the global batch. Returns the loss for Lightning."""
        self.zero_gradients()
        loss_of.look_ahead(list(step), hold_first=True)  # only a loss over the whole batch needs this
        if self.trainer.world_size == 1:
            return self.for_lightning(self.add_gradients(list(step), loss_of))
        messages = self.messages
        sent: list[list[dist.Work]] = []

        def send_up_to(stage: int) -> None:  # every rank sends the same messages in the same order
            for tensors in messages[len(sent) : stage + 1]:
                sent.append([dist.all_reduce(each, async_op=True) for each in tensors])

        losses = self.add_gradients(list(step), loss_of, after_stage=send_up_to)
        send_up_to(len(messages))
        for works in sent:
            for work in works:
                work.wait()  # on a GPU, only the device waits
        return self.for_lightning(losses)

    def add_gradients(
        self, micro_batches: Sequence[MicroBatch], loss_of: StepLoss, after_stage: AfterStage = None
    ) -> list[Tensor]:
        """Run each micro-batch forwards and backwards, and return their losses. `after_stage` is for the last."""
        losses, scaler = [], getattr(self.trainer.precision_plugin, "scaler", None)
        for micro_batch in trimming_heap(micro_batches):
            loss = loss_of(micro_batch)
            losses.append(loss.detach())
            with torch.autocast(loss.device.type, enabled=False):
                is_last = len(losses) == len(micro_batches)
                self.backward(scaler.scale(loss) if scaler else loss, after_stage if is_last else None)
        return losses

    def backward(self, loss: Tensor, after_stage: AfterStage) -> None:
        if self._flat_gradients and after_stage:
            self._flat_gradients.backward(loss, after_stage)
        else:
            loss.backward()

    def for_lightning(self, losses: list[Tensor]) -> Tensor:
        """The step's loss, as this rank's share suggests. The gradients are set, so it has none to give."""
        own = losses[0] if len(losses) == 1 else torch.stack(losses).sum()
        return own * self.trainer.world_size if self.trainer.world_size > 1 else own

    def average_gradients(self) -> None:
        """Each rank has added a term of its own to the global batch's gradient. Give all their mean, as DDP would."""
        ranks = self.trainer.world_size
        for gradients in chain.from_iterable(self.messages) if ranks > 1 else ():
            dist.all_reduce(gradients.div_(ranks))

    @property
    def messages(self) -> list[list[Tensor]]:
        """The memory that holds the gradients: that of each stage of the backward pass, and then all the rest."""
        assert self._flat_gradients
        return self._flat_gradients.messages

    def zero_gradients(self) -> None:
        optimizer, encoder = self.trainer.optimizers[0], self.module.network.encoder
        # CUDA graphs reuse their gradients' memory in the next pass, so there too each weight needs memory of its own.
        if self.trainer.world_size == 1 and not encoder.graphed:
            return optimizer.zero_grad()
        if self._flat_gradients is None:
            self._flat_gradients = FlatGradients(_parameters_of(optimizer), encoder.layer_numbers())
        self._flat_gradients.zero()

    def clip(self, optimizer: Optimizer, limit: float, by_value: bool, task: str) -> None:
        """Make the summed gradients of a step of `task` ready for the optimizer. A `limit` of 0 is none."""
        parameters = _parameters_of(optimizer)
        if limit and by_value:
            nn.utils.clip_grad_value_(parameters, limit)
        elif limit:
            nn.utils.clip_grad_norm_(parameters, limit)
        for parameter in parameters:  # such as the heads that sat out; on several ranks, theirs are zero already
            if parameter.grad is None and parameter.requires_grad:
                parameter.grad = torch.zeros_like(parameter)


def _parameters_of(optimizer: Optimizer) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class FlatGradients:
    """Keeps the gradients of `parameters` in a few long tensors, which the ranks can exchange as they are.

    Args:
        parameters: The same on all ranks.
        layer_of: As `Encoder.layer_numbers`. The matrices of a few layers make a stage of the backward pass.

    Attributes:
        messages: As `Reducer.messages`.
    """

    def __init__(self, parameters: Sequence[nn.Parameter], layer_of: dict[nn.Parameter, int]) -> None:
        staged = [each for each in parameters if layer_of.get(each) and each.dim() > 1 and each.requires_grad]
        top = max((layer_of[each] for each in staged), default=0)
        self._stage_of = {each: (top - layer_of[each]) // LAYERS_PER_STAGE for each in staged}
        stages = max(self._stage_of.values(), default=-1) + 1
        self._stages = [[each for each in staged if self._stage_of[each] == stage] for stage in range(stages)]
        self._views: dict[nn.Parameter, Tensor] = {}
        rest = [each for each in parameters if each not in self._stage_of]
        self.messages = [list(self._allocate(part)) for part in (*self._stages, rest)]
        self._hooks = [each.register_post_accumulate_grad_hook(self._note_added) for each in staged]
        self._after_stage: AfterStage = None

    def _allocate(self, parameters: list[nn.Parameter]) -> Iterator[Tensor]:
        for dtype in dict.fromkeys(each.dtype for each in parameters):
            sizes = {each: each.numel() for each in parameters if each.dtype == dtype}
            flat = parameters[0].new_zeros(sum(sizes.values()), dtype=dtype)
            for parameter, view in zip(sizes, flat.split([*sizes.values()]), strict=True):
                self._views[parameter] = view.view_as(parameter)
            yield flat

    def zero(self) -> None:
        for tensors in self.messages:
            for flat in tensors:
                flat.zero_()
        for parameter, view in self._views.items():  # `Module.zero_grad` may have dropped them
            parameter.grad = view if parameter.requires_grad else None

    def backward(self, loss: Tensor, after_stage: AfterStage) -> None:
        """A stage with a weight that the pass does not reach is not reported, and nor are those after it."""
        self._due, self._done = [set(stage) for stage in self._stages], 0
        self._after_stage = after_stage
        try:
            loss.backward()
        finally:
            self._after_stage = None

    def _note_added(self, parameter: Any) -> None:
        if self._after_stage is None:
            return
        if (stage := self._stage_of[parameter]) < self._done:
            raise RuntimeError("A gradient grew after it was sent. Give torch's `checkpoint` use_reentrant=False.")
        self._due[stage].discard(parameter)
        while self._done < len(self._due) and not self._due[self._done]:
            self._after_stage(self._done)
            self._done += 1

    def remove_hooks(self) -> None:
        for hook in self._hooks:
            hook.remove()
