"""The token budget, and the work that ranks share on a stream."""

import os

import pytest
import torch

from lockstep.data.loading import Loading
from lockstep.doc import Doc
from lockstep.errors import InputError
from lockstep.scoring import Scorer
from tests.support import corpus

BUDGET = 24


@pytest.fixture(scope="module")
def job(lockstep):
    return lockstep.job("trainer.max_steps=24", "mixing=round_robin")


def steps_of(job, **loading):
    return list(Loading(7, **loading).steps(job.splits["train"], enumerate(job.plan)))


def test_training_micro_batches_fit_the_budget_and_hold_every_token_and_target_once(job):
    parted = set()
    for whole, *ranks in zip(
        steps_of(job),
        *(steps_of(job, rank=rank, world_size=2, micro_batch_tokens=BUDGET) for rank in (0, 1)),
        strict=True,
    ):
        (expected,), batches = whole, [batch.data for step in ranks for batch in step if batch.ids]
        assert all(len(data.ids) <= BUDGET or len(data.lengths) == 1 for data in batches)
        for values in ("ids", "target"):
            found = [value for data in batches for value in getattr(data, values)]
            assert sorted(found) == sorted(getattr(expected.data, values))
        parted |= {whole.task for data in batches for example in data.examples if example.first_window}
    assert parted == {*corpus.present("places", "where", "cloze")}


def test_scoring_fits_the_budget_and_gives_the_same_logits(job):
    network, sizes = job.network.double().eval(), []
    hook = network.encoder.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0].ids)))
    feeds = {name: job.splits["val"][name] for name in corpus.present("places", "where")}
    for batch, output in Scorer(network, Loading(7, micro_batch_tokens=BUDGET)).read(feeds):
        assert max(sizes) <= BUDGET
        assert torch.allclose(output.logits, network(batch.task, batch.data), rtol=0, atol=1e-12)
        sizes.clear()
    hook.remove()


@pytest.mark.addon("predict")
def test_prediction_fits_the_budget(job):
    from lockstep.addons.predict import answering

    network, sizes = job.network.eval(), []
    hook = network.encoder.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0].ids)))
    inputs = answering.encode(network.tasks, [{"places": Doc.from_words(["cat"] * 5000)}])
    assert len(answering.answer(network, inputs)[0]["places"]["prediction"]) == 5000
    assert max(sizes) <= 4096 < sum(sizes)
    hook.remove()


@pytest.fixture
def stream(lockstep, tmp_path):
    file = corpus.write_rows(tmp_path / "rows.jsonl", corpus.rows("flow", "train"))
    return lockstep.job(lockstep.tasks("flow"), f"tasks.flow.train={file}", "trainer.max_steps=6"), file


def test_ranks_tokenise_only_their_own_rows_of_a_stream_and_a_resume_none_before_its_place(stream, monkeypatch):
    job, tokenised = stream[0], []
    task = job.network.tasks["flow"]
    encode = task.encode
    monkeypatch.setattr(task, "encode", lambda docs: tokenised.extend(doc.meta.line for doc in docs) or encode(docs))
    for rank in range(3):
        steps_of(job, rank=rank, world_size=3)
    assert sorted(tokenised) == sorted(2 * list(range(1, corpus.TRAIN_ROWS + 1)))
    tokenised.clear()
    list(Loading(7).steps(job.splits["train"], [(4, job.plan[4])]))
    assert len(tokenised) == 7


def test_a_stream_that_changes_during_the_run_ends_it_with_the_cause(stream):
    job, file = stream
    steps, stamp = Loading(7).steps(job.splits["train"], enumerate(job.plan)), file.stat()
    next(steps)
    file.write_text(file.read_text().replace("cat", "dog"))
    os.utime(file, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))  # the same size and time
    with pytest.raises(InputError, match=r"rows.jsonl has changed during the run"):
        list(steps)
