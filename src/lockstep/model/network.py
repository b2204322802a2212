"""One encoder and a head per task."""

import copy
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from lockstep import registry
from lockstep.model.encoder import Encoder
from lockstep.model.heads import AUTO_CLASSES, CustomHead, FamilyHead, HasLayers, Head, HeadOutput, KindHead
from lockstep.model.pretrained import Pretrained
from lockstep.registry import resolve
from lockstep.seeds import seed_for
from lockstep.tasks.base import Task
from lockstep.tasks.batch import TEXT_HEADS, Batch, Example
from lockstep.tasks.long_inputs import pooled


class Network(nn.Module):
    """The encoder of `pretrained`, and a head for each of `tasks`. `seed` decides the heads' first weights."""

    def __init__(self, pretrained: Pretrained, tasks: Mapping[str, Task], seed: int = 0) -> None:
        super().__init__()
        self.tasks = dict(sorted(tasks.items()))
        self.encoder = Encoder(pretrained)
        self.heads = nn.ModuleDict()
        self.added: set[str] = set()  # the names of new parameters that a feature has added
        self.seen: bytes | None = None  # the `Seen.file` to save with it
        for name, task in self.tasks.items():
            # The prefix keeps a task called `type` or `train` clear of a module's own attributes.
            self.heads[f"for_{name}"] = head = _new_head(task, self.encoder, seed)
            if task.head in TEXT_HEADS:
                head.pooling = task.decided.pooling = task.decided.pooling or head.pooling
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(seed_for(seed, "parameters", name))
                head.add_learnt(task.new_parameters())
            self.take_task(task)
        for parameter in self.parameters():
            # A checkpoint from TensorFlow has transposed matrices. The CPU's fused AdamW would pair their numbers with
            # the wrong ones of a flat gradient, and safetensors would not save them.
            parameter.data = parameter.data.contiguous()
        self.train()  # `from_pretrained` leaves dropout off

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def head(self, task: str) -> Head:
        """The head of the task with this name."""
        head = self.heads[f"for_{task}"]
        assert isinstance(head, Head)
        return head

    def take_task(self, task: Task) -> None:
        """Put `task` in `tasks`. If its kind has parameters, a copy takes its place, which reads those of the head.

        So the data's own task holds no weights. It goes to the loader's workers, and may serve other networks.
        """
        if learnt := self.head(task.name).learnt:
            task = copy.copy(task)
            task.parameters = learnt
        self.tasks[task.name] = task

    def take_head(self, task: str, other: "Network") -> None:
        """Replace a task's head by that of `other`, before there is an optimizer."""
        self.heads[f"for_{task}"] = other.head(task).to(next(self.parameters()))
        vars(self).pop("_head_parameters", None)
        self.take_task(self.tasks[task])

    def forward(self, task: str, batch: Batch) -> Tensor:
        """Logits in float32 or better: a row per text or pair for sequence heads, else a row per pick."""
        return pooled(self.tasks[task], self.forward_each([(task, batch)])[0].logits, batch)

    def forward_each(self, batches: Sequence[tuple[str, Batch]], with_vectors: Container[str] = ()) -> list[HeadOutput]:
        """The output for each (task, batch) pair, from one pass of the encoder. A text's windows are not pooled yet.

        Args:
            batches: All on one device. They must hold the same tokens; their picks and targets may differ. The first
                batch's examples key the encoder's dropout, and each batch's own key its head's.
            with_vectors: The tasks whose outputs get their vectors.
        """
        (name, first), *others = batches
        for other, batch in others:
            if not first.same_tokens(batch):
                raise ValueError(f"The tasks {name!r} and {other!r} read different tokens and cannot share a pass.")
        reads = [self.head(task).reads(batch) for task, batch in batches]
        return self.forward_shared(first, batches, reads, with_vectors)

    def forward_shared(
        self,
        inputs: Batch,
        batches: Sequence[tuple[str, Batch]],
        reads: Sequence[np.ndarray],
        with_vectors: Container[str] = (),
    ) -> list[HeadOutput]:
        """Run the encoder on `inputs`, and each task's head on the hidden states at its `reads` in `inputs.ids`."""
        if len(reads) > 1:
            wanted = np.unique(np.concatenate(reads))
            shared = self.encoder(inputs, wanted)
            states = [shared.index_select(0, inputs.tensor(np.searchsorted(wanted, places))) for places in reads]
        else:
            states = [self.encoder(inputs, reads[0])]
        outputs = []
        for (task, batch), hidden in zip(batches, states, strict=True):
            head = self.head(task)
            logits = head(hidden, batch)
            for parameter in self.tasks[task].parameters.values():
                # This adds 0. Under DeepSpeed all ranks must get the same gradients, whatever their losses read.
                logits = logits + parameter.flatten()[:0].sum()
            output = HeadOutput(logits, head.pool(hidden, batch) if task in with_vectors else None)
            outputs.append(output.map(lambda part: part.to(torch.promote_types(part.dtype, torch.float32))))
        return outputs

    @torch.no_grad()
    def has_dropout(self, task: str) -> bool:
        """Whether other masks give `task` other logits. It runs the network, so ask in `Feature.adapt`."""
        tokenizer = self.tasks[task].tokenizer
        example = Example.of([tokenizer.window(*tokenizer.pieces(["a short trial"]), picks=[0])])
        batches = [Batch([replace(example, key=key + row) for row in range(8)]).to(self.device) for key in (1, 9)]
        with torch.random.fork_rng(devices=[]):
            return not torch.equal(*(self(task, batch) for batch in batches))

    def new_parameters(self) -> list[nn.Parameter]:
        """The parameters that are not pretrained: those of new heads, and any that were added."""
        of_heads = [self.head(task).model.get_parameter(name) for task in self.tasks for name in self.head(task).new]
        return of_heads + [self.get_parameter(name) for name in self.added]

    def freeze_head(self, task: str) -> None:
        for parameter in self._head_parameters[task]:
            parameter.requires_grad_(False)

    def can_learn(self, task: str) -> bool:
        """Whether a step of `task` has any weight to change."""
        return any(each.requires_grad for each in (*self.encoder.parameters(), *self._head_parameters[task]))

    @cached_property
    def _head_parameters(self) -> dict[str, list[nn.Parameter]]:
        return {task: list(map(self.head(task).model.get_parameter, self.head(task).own)) for task in self.tasks}

    @torch.no_grad()
    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Copy in `weights`, which has a tensor for each name in `named_parameters`."""
        for name, parameter in self.named_parameters():
            parameter.copy_(weights[name])


def _new_head(task: Task, encoder: Encoder, seed: int) -> Head:
    if task.head not in AUTO_CLASSES:
        return resolve(task.head, registry.entries("heads"), f"tasks.{task.name}.kind: its head")(task, encoder)
    if task.spec.head is not None:
        return CustomHead(task, encoder, seed)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed_for(seed, "head", task.name))
        if task.decided.prototypes:
            return resolve("prototypes", registry.entries("heads"), f"tasks.{task.name}.options")(task, encoder)
        if isinstance(task, HasLayers):
            return KindHead(task, encoder, task.head_layers(encoder.pretrained.config.hidden_size))
    return FamilyHead(task, encoder, seed)
