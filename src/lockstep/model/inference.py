"""Run a network outside training, and decode what it gives. Validation, scoring and prediction all do it here."""

import copy
import math
from collections.abc import Callable, Container, Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import torch
from torch import Tensor

from lockstep.distributed.allocator import explaining_out_of_memory, trim_heap
from lockstep.doc import Doc
from lockstep.model.heads import HeadOutput
from lockstep.tasks.base import Task, examples_of
from lockstep.tasks.batch import TEXT_HEADS, Batch, Example, forward_passes
from lockstep.tasks.kinds import needed_task
from lockstep.tasks.long_inputs import pooled

if TYPE_CHECKING:
    from lockstep.tasks.scores import RowStates, Score

AUTOCAST = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
LARGE_LOGITS_BYTES = 2**25

Result = dict[str, Any]  # what the user gets for one input


class AnyNetwork(Protocol):
    """A `Network`, or something that takes its place outside training, as an ONNX export does."""

    tasks: dict[str, Task]

    @property
    def device(self) -> torch.device: ...

    def forward_each(
        self, batches: Sequence[tuple[str, Batch]], with_vectors: Container[str] = ()
    ) -> list[HeadOutput]: ...


def run_heads(
    network: AnyNetwork,
    batches: Sequence[tuple[str, Batch]],
    precision: str,
    max_tokens: int | None,
    before_pass: Callable[[], None] = lambda: None,
    with_vectors: Container[str] = (),
    on_device: Container[str] = (),
) -> list[HeadOutput]:
    """The output for each (task, batch) pair, in float64 on the CPU. A text's windows are pooled.

    Args:
        network: In evaluation mode, on its device.
        batches: They hold the same tokens, which the encoder reads once.
        precision: A mixed precision turns autocast on. Any other leaves autocast as the caller has it.
        max_tokens: A longer example runs in several forward passes.
        before_pass: It may raise an exception, to give up the passes that are left.
        with_vectors: The tasks whose outputs also get a vector for each example: the mean of its windows' or picks'.
        on_device: The tasks whose logits stay on the device, in the type that the network gives them.
    """
    device, names, by_pass = network.device, [name for name, _ in batches], []
    autocast = torch.autocast(device.type, AUTOCAST[precision]) if precision in AUTOCAST else nullcontext()
    with torch.no_grad(), autocast, explaining_out_of_memory([batches[0][1]], max_tokens):
        for parts in zip(*(forward_passes(batch, max_tokens) for _, batch in batches), strict=True):
            before_pass()
            inputs = [(name, part.to(device)) for name, part in zip(names, parts, strict=True)]
            by_pass.append(
                [
                    HeadOutput(
                        logits if name in on_device else _on_host(logits), None if own is None else _on_host(own)
                    )
                    for name, (logits, own) in zip(names, network.forward_each(inputs, with_vectors), strict=True)
                ]
            )
    if sum(each.logits.nbytes for outputs in by_pass for each in outputs if each.logits.is_cpu) > LARGE_LOGITS_BYTES:
        trim_heap()
    outputs = []
    for (name, batch), parts in zip(batches, zip(*by_pass, strict=True), strict=True):
        logits = pooled(network.tasks[name], _joined([part.logits for part in parts]), batch.to(parts[0].logits.device))
        batch.to(torch.device("cpu"))
        vectors = None
        if name in with_vectors:
            vectors = _joined([part.vectors for part in parts])
            counts = batch.windows_per_example if network.tasks[name].head in TEXT_HEADS else batch.picks_per_example
            if set(counts) != {1}:
                vectors = torch.stack([own.sum(0) / max(len(own), 1) for own in vectors.split(counts)])
        outputs.append(HeadOutput(logits, vectors))
    return outputs


def infer(
    network: AnyNetwork,
    batches: Sequence[tuple[str, Batch]],
    precision: str,
    max_tokens: int | None,
    before_pass: Callable[[], None] = lambda: None,
    with_vectors: bool = False,
    on_device: Container[str] = (),
) -> list[HeadOutput]:
    """As `run_heads`, with all that `predicted_docs` needs.

    A task that `needs_vectors` gets them. For a task that builds on the one that it joins, that task runs
    in the same pass, and each example gets its `joined_prediction`.
    """
    tasks, of_joined = network.tasks, []
    for name, batch in batches:
        if joined := needed_task(tasks[name]):
            own = Batch(examples_of(tasks[joined], [Doc(example.doc.texts) for example in batch.examples]))
            if not own.same_tokens(batch):
                raise tasks[name].error("joins", f"{joined} has its own way to tokenise, so they cannot share a pass.")
            of_joined.append((batch, joined, own))
    everything = [*batches, *((joined, own) for _, joined, own in of_joined)]
    needing = {name for name, _ in everything if with_vectors or tasks[name].needs_vectors}
    outputs = run_heads(network, everything, precision, max_tokens, before_pass, needing, on_device)
    for (batch, joined, own), output in zip(of_joined, outputs[len(batches) :], strict=True):
        for example, doc in zip(batch.examples, predicted_docs(tasks[joined], output, own), strict=True):
            example.joined_prediction = doc
    return outputs[: len(batches)]


def predicted_docs(task: Task, output: HeadOutput, batch: Batch) -> list[Doc]:
    """What `task.decode` makes of the logits, with the task's postprocessing."""
    logits = task.postprocess_logits(output.logits)
    docs = batch.decoded(task, logits)
    if not all(isinstance(doc, Doc) for doc in docs):
        raise task.error("kind", f"`decode` of {task.spec.kind} must return a list of lockstep.Doc.")
    return task.postprocess_docs(docs, logits, output.vectors, batch)


def result_of(task: Task, predicted: Doc, example: Example) -> Result:
    """The result for one example, before `task.postprocess_result`."""
    return task.result(predicted) | predicted.extras | ({"truncated": True} if example.truncated else {})


def empty_result(task: Task) -> Result:
    """The result for an input that leaves nothing to answer, before `task.postprocess_result`."""
    return task.result(Doc()) | {"empty": True}


class _BatchToScore(Batch):
    """What a kind gets in scoring. What it notes ends with it, while `batch` lives as long as its whole step."""

    def __init__(self, batch: Batch, device: torch.device) -> None:
        vars(self).update(vars(batch), examples=batch.examples, device=device, prepared={})
        self.by_example = np.zeros(self.size)

    def decoded(self, task: Task, logits: Tensor) -> list[Doc]:
        """Each caller gets its own copies, since a subclass's `metric_inputs` may edit them."""
        last_task, last_logits, docs = self.prepared.get("decoded", (None, None, []))
        if last_task is not task or last_logits is not logits:
            docs = list(task.decode(logits, self))
            self.prepared["decoded"] = task, logits, docs
        return list(map(copy.copy, docs))

    def weighted_sum(self, losses: Tensor, per_example: Sequence[int] | int = 1) -> Tensor:
        """It notes each example's part in `by_example`, and adds in float64, on the CPU."""
        owners = np.repeat(np.arange(self.size), per_example)
        if losses.shape != owners.shape:
            return super().weighted_sum(losses, per_example)
        weighted = losses.cpu().double() * torch.from_numpy(self.row_weights[owners])
        self.by_example += np.bincount(owners, weighted.numpy(force=True), self.size)
        return weighted.sum()


class ScoredBatch:
    """Some examples with their logits, as `task` scores them. Each result is computed when it is first asked for.

    `places` are always those of some of the examples, in their order.
    """

    def __init__(self, task: Task, data: Batch, logits: Tensor, vectors: Tensor | None = None) -> None:
        self.task, self.data, self.logits, self.vectors = task, _BatchToScore(data, logits.device), logits, vectors
        self._states: dict[str, list[RowStates]] = {}
        self._selections: dict[tuple[int, ...], ScoredBatch] = {}

    @cached_property
    def edges(self) -> list[int]:
        """Where each example's rows of logits start, and where the last one's end."""
        return np.cumsum([0, *self.data.rows_per_example(self.task.head)]).tolist()

    def part(self, places: Sequence[int]) -> "ScoredBatch":
        """Those examples as a batch of their own."""
        logits = torch.cat([self.logits[self.edges[place] : self.edges[place + 1]] for place in places])
        vectors = None if self.vectors is None else self.vectors[list(places)]
        return ScoredBatch(self.task, Batch([self.data.examples[place] for place in places]), logits, vectors)

    def only(self, places: Sequence[int]) -> "ScoredBatch":
        """A `part` that is kept, for a loss or a metric that cannot tell a batch's examples apart."""
        if len(places) == self.data.size:
            return self
        if (key := tuple(places)) not in self._selections:
            self._selections[key] = self.part(places)
        return self._selections[key]

    @cached_property
    def _losses(self) -> tuple[float, list[float] | None]:
        """The summed loss, and each example's if the sum is a `Batch.weighted_sum` of them."""
        total, by_example = float(self.task.loss(self.logits, self.data)), self.data.by_example
        return total, by_example.tolist() if math.isclose(total, by_example.sum(), rel_tol=1e-12) else None

    def loss(self, places: Sequence[int]) -> float:
        """The summed loss of those examples."""
        total, by_example = self._losses
        if len(places) == self.data.size:
            return total
        return math.fsum([by_example[place] for place in places]) if by_example else self.only(places).loss(places)

    @cached_property
    def inputs(self) -> tuple[Any, ...]:
        """The arguments of each metric's `update`. There are none without a row of logits."""
        return self.task.metric_inputs(self.logits, self.data) if len(self.logits) else ()

    def row_states(self, name: str, score: "Score", places: Sequence[int]) -> list["RowStates"]:
        """What those examples add to the task's metric `name`, which is a `score`."""
        if name not in self._states:
            self._states[name] = list(score.row_states(*self.inputs)) if self.inputs else []
        states = self._states[name]
        if len(places) == self.data.size:
            return states
        # A kind may give a metric an entry for each token, or for only some of the examples.
        if len(states) == self.data.size and (not torch.is_tensor(self.inputs[0]) or self.task.head in TEXT_HEADS):
            return [states[place] for place in places]
        return self.only(places).row_states(name, score, places)

    @cached_property
    def docs(self) -> list[Doc]:
        """The predicted documents."""
        return predicted_docs(self.task, HeadOutput(self.logits, self.vectors), self.data)


def _on_host(values: Tensor) -> Tensor:
    return values.cpu().double()


def _joined(parts: Sequence[Any]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))
