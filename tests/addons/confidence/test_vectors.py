"""The vectors that a head reads, against a stock `transformers` model."""

import pytest
import torch
from transformers import AutoModel

from lockstep.data.loading import Loading
from lockstep.scoring import Scorer
from tests.support import encoders


@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_the_ranks_read_each_examples_vector_once_as_a_stock_model_gives_it(lockstep, tmp_path, family):
    encoder = encoders.build(family, tmp_path)
    job = lockstep.job(
        lockstep.tasks("colour"), f"model.encoder={encoder}", "tasks.colour.max_length=7", "tasks.colour.truncate=false"
    )
    feed, stock = job.splits["train"]["colour"], AutoModel.from_pretrained(encoder)
    wanted = []
    for example in map(feed.file.__getitem__, range(len(feed))):
        windows = torch.tensor(example.ids).long().split(list(example.lengths))
        states = [stock(ids[None])[0][0].detach() for ids in windows]
        vectors = [each[0] if family == "bert" else each.mean(0) for each in states]
        wanted.append(torch.stack(vectors).mean(0).double())
    for ranks in (1, 3):
        loadings = [Loading(4, rank=rank, world_size=ranks, micro_batch_tokens=8) for rank in range(ranks)]
        passes = (Scorer(job.network.eval(), each).read({"colour": feed}, with_vectors=True) for each in loadings)
        read = [(batch.data, output.vectors) for each in passes for batch, output in each if batch.ids]
        lines = torch.tensor([example.doc.meta.line for batch, _ in read for example in batch.examples])
        found = torch.cat([vectors for _, vectors in read])[lines.argsort()]
        torch.testing.assert_close(found, torch.stack(wanted), rtol=0, atol=1e-5)
