"""The vectors that a head reads, against a stock `transformers` model."""

import pytest
import torch
from transformers import AutoModel

from lockstep.data.loading import Loading
from lockstep.evaluation.scoring import Scorer
from lockstep.evaluation.vectors import class_sums
from tests.support import encoders


@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_the_ranks_class_sums_add_up_to_those_of_a_stock_model(lockstep, tmp_path, family):
    encoder = encoders.build(family, tmp_path)
    job = lockstep.job(
        lockstep.tasks("colour"), f"model.encoder={encoder}", "tasks.colour.max_length=7", "tasks.colour.truncate=false"
    )
    feed, stock = job.splits["train"]["colour"], AutoModel.from_pretrained(encoder)
    wanted = torch.zeros(3, 16, dtype=torch.float64)
    for example in map(feed.file.__getitem__, range(len(feed))):
        windows = torch.tensor(example.ids).long().split(list(example.lengths))
        states = [stock(ids[None])[0][0].detach() for ids in windows]
        vectors = [each[0] if family == "bert" else each.mean(0) for each in states]
        wanted[int(example.target[0])] += torch.stack(vectors).mean(0)
    for ranks in (1, 3):
        loadings = [Loading(4, rank=rank, world_size=ranks, micro_batch_tokens=8) for rank in range(ranks)]
        sums, counts = zip(*(class_sums(Scorer(job.network.eval(), each), feed) for each in loadings), strict=True)
        torch.testing.assert_close(sum(sums), wanted, rtol=0, atol=1e-4)
        assert sum(counts).tolist() == feed.task.label_counts().tolist()
