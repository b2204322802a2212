"""The vectors that a sequence head reads, for single examples and summed by class."""

from collections.abc import Iterator

import torch
from torch import Tensor

from lockstep.data.budget import forward_passes
from lockstep.data.feeds import TaskFeed
from lockstep.data.loading import EvaluationLoader
from lockstep.evaluation.scoring import Scorer
from lockstep.model.network import Network
from lockstep.tasks.batch import Batch

FIXED_POINT = 2**30


@torch.no_grad()
def example_vectors(network: Network, task: str, batch: Batch, max_tokens: int | None) -> Tensor:
    """[examples, hidden size], in float64 on the CPU. A long example gets the mean of its windows' vectors."""
    head, by_pass = network.head(task), []
    for part in forward_passes(batch, max_tokens):
        hidden = network.encoder(part.to(network.device), head.reads(part))
        by_pass.append(head.pool(hidden, part).cpu().double())
    batch.to(torch.device("cpu"))
    windows = [len(example.lengths) for example in batch.examples]
    return torch.stack([own.mean(0) for own in torch.cat(by_pass).split(windows)])


def read_vectors(scorer: Scorer, feed: TaskFeed) -> Iterator[tuple[Batch, Tensor]]:
    """Yield each of this rank's micro-batches with its vectors. Over all ranks, every example comes once."""
    name, network = feed.task.name, scorer.network
    assert isinstance(network, Network)
    for (step,) in EvaluationLoader({name: feed}, scorer.loading):
        for micro_batch in step:
            scorer.beat(f"reading the vectors of task {name!r}")
            if micro_batch.ids:
                batch = micro_batch.data
                yield batch, example_vectors(network, name, batch, scorer.loading.micro_batch_tokens)


def class_sums(scorer: Scorer, feed: TaskFeed) -> tuple[Tensor, Tensor]:
    """For a task with one label per row: each label's summed vectors [labels, hidden size], and its number of rows.

    All ranks must call it, and all get the same. The sums are taken in whole numbers, so their order does not matter.
    """
    assert isinstance(scorer.network, Network)
    labels, size = len(feed.task.labels), scorer.network.encoder.pretrained.config.hidden_size
    sums, counts = torch.zeros(labels, size, dtype=torch.long), torch.zeros(labels, dtype=torch.long)
    for batch, vectors in read_vectors(scorer, feed):
        labelled = [place for place, example in enumerate(batch.examples) if example.labelled]
        classes = torch.tensor([int(batch.examples[place].target[0]) for place in labelled], dtype=torch.long)
        sums.index_add_(0, classes, (vectors[labelled] * FIXED_POINT).round().long())
        counts += classes.bincount(minlength=labels)
    return scorer.ranks.all_reduce_sum(sums).double() / FIXED_POINT, scorer.ranks.all_reduce_sum(counts)
