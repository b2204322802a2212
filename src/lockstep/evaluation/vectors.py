"""The vectors that a sequence head reads."""

from collections.abc import Iterator

import torch
from torch import Tensor

from lockstep.data.budget import forward_passes
from lockstep.data.feeds import TaskFeed
from lockstep.data.loading import EvaluationLoader
from lockstep.evaluation.scoring import Scorer
from lockstep.model.network import Network
from lockstep.tasks.batch import Batch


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
