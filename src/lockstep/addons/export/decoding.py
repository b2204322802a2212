"""What the trials of both formats share. An export must decode its outputs to the model's own results."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from lockstep.model.heads import HeadOutput
from lockstep.model.inference import Result, predicted_docs, result_of
from lockstep.readers.base import Misfit
from lockstep.tasks.base import Task, examples_of
from lockstep.tasks.batch import Batch

TEXTS = ("a", "The Red cat", "Is it 2 in 北京?")  # of different lengths, so that a batch is padded


def trial_batch(task: Task) -> Batch | None:
    """`TEXTS`, read and encoded as for `predict`. None if the kind's reader takes no plain texts."""
    reader = task.reader(task.spec).for_prediction()
    ending = f" {task.tokenizer.pretrained.mask_token}" if task.head == "masked_lm" else ""
    inputs = [text.split() if reader.reads_words else [text + ending] * reader.input_count for text in TEXTS]
    try:
        docs = [reader.from_parts(parts, parts) for parts in inputs]
    except Misfit:
        return None
    return Batch(examples_of(task, docs))


def decoded(task: Task, output: HeadOutput, batch: Batch) -> list[Result]:
    """What a user would get.

    A trial first compares the logits within a tolerance. It then decodes the export's logits on both sides, and wants
    equal results. If each side decoded its own, rounding could tip a near tie and refuse a sound export.
    """
    pairs = zip(predicted_docs(task, output, batch), batch.examples, strict=True)
    return [task.postprocess_result(result_of(task, doc, example)) for doc, example in pairs]


@contextmanager
def silenced_libraries() -> Iterator[None]:
    """No log and no warning, for a call in which a library gives advice to its own users."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)
