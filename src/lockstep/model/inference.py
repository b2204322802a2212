"""Run a network outside training, and decode what it gives. Validation, scoring and prediction all do it here."""

from collections.abc import Callable, Container, Sequence
from contextlib import nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor

from lockstep.distributed.allocator import explaining_out_of_memory, trim_heap
from lockstep.doc import Doc
from lockstep.model.heads import HeadOutput
from lockstep.tasks.base import Task, examples_of
from lockstep.tasks.batch import Batch, Example, forward_passes
from lockstep.tasks.kinds import needed_task
from lockstep.tasks.long_inputs import pooled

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
) -> list[HeadOutput]:
    """The output for each (task, batch) pair, in float64 on the CPU. A text's windows are pooled.

    Args:
        network: In evaluation mode, on its device.
        batches: They hold the same tokens, which the encoder reads once.
        precision: A mixed precision turns autocast on. Any other leaves autocast as the caller has it.
        max_tokens: A longer example runs in several forward passes.
        before_pass: It may raise an exception, to give up the passes that are left.
        with_vectors: The tasks whose outputs also get a vector for each example: the mean of its windows'.
    """
    device, names, by_pass = network.device, [name for name, _ in batches], []
    autocast = torch.autocast(device.type, AUTOCAST[precision]) if precision in AUTOCAST else nullcontext()
    with torch.no_grad(), autocast, explaining_out_of_memory([batches[0][1]], max_tokens):
        for parts in zip(*(forward_passes(batch, max_tokens) for _, batch in batches), strict=True):
            before_pass()
            on_device = [(name, part.to(device)) for name, part in zip(names, parts, strict=True)]
            by_pass.append(
                [each.map(lambda part: part.cpu().double()) for each in network.forward_each(on_device, with_vectors)]
            )
    if sum(each.logits.nbytes for outputs in by_pass for each in outputs) > LARGE_LOGITS_BYTES:
        trim_heap()
    outputs = []
    for (name, batch), parts in zip(batches, zip(*by_pass, strict=True), strict=True):
        batch.to(torch.device("cpu"))
        logits = pooled(network.tasks[name], _joined([part.logits for part in parts]), batch)
        vectors = None
        if name in with_vectors:
            vectors = _joined([part.vectors for part in parts])
            if len(vectors) > len(batch.examples):
                vectors = torch.stack([own.mean(0) for own in vectors.split(batch.windows_per_example)])
        outputs.append(HeadOutput(logits, vectors))
    return outputs


def infer(
    network: AnyNetwork,
    batches: Sequence[tuple[str, Batch]],
    precision: str,
    max_tokens: int | None,
    before_pass: Callable[[], None] = lambda: None,
    with_vectors: bool = False,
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
    outputs = run_heads(network, everything, precision, max_tokens, before_pass, needing)
    for (batch, joined, own), output in zip(of_joined, outputs[len(batches) :], strict=True):
        for example, doc in zip(batch.examples, predicted_docs(tasks[joined], output, own), strict=True):
            example.joined_prediction = doc
    return outputs[: len(batches)]


def predicted_docs(task: Task, output: HeadOutput, batch: Batch) -> list[Doc]:
    """What `task.decode` makes of the logits, with the task's postprocessing."""
    logits = task.postprocess_logits(output.logits)
    docs = task.decode(logits, batch)
    if not all(isinstance(doc, Doc) for doc in docs):
        raise task.error("kind", f"`decode` of {task.spec.kind} must return a list of lockstep.Doc.")
    return task.postprocess_docs(docs, logits, output.vectors, batch)


def result_of(task: Task, predicted: Doc, example: Example) -> Result:
    """The result for one example, before `task.postprocess_result`."""
    return task.result(predicted) | predicted.extras | ({"truncated": True} if example.truncated else {})


def empty_result(task: Task) -> Result:
    """The result for an input that leaves nothing to answer, before `task.postprocess_result`."""
    return task.result(Doc()) | {"empty": True}


def _joined(parts: Sequence[Any]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))
