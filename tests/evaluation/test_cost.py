"""Scoring does each piece of work once, and gives what scoring each selection of rows by itself would."""

import random
import weakref
from collections import Counter

import numpy as np
import pytest
import torch
from torchmetrics import MeanAbsoluteError

import lockstep as package
from lockstep.callbacks import BestModel, RunFolder
from lockstep.data import holdout
from lockstep.data.loading import Loading
from lockstep.distributed.ranks import Ranks
from lockstep.mixing import MicroBatch
from lockstep.model.heads import HeadOutput
from lockstep.model.inference import ScoredBatch, predicted_docs
from lockstep.scoring import PARTS, Scoreboard, Scorer, as_scores, new_metrics
from lockstep.tasks.batch import Batch
from lockstep.tasks.classification import Classification
from lockstep.tasks.mlm import MaskedLM
from lockstep.tasks.regression import Regression
from lockstep.tasks.scores import Accuracy
from lockstep.tasks.tagging import Tagging
from tests.support import corpus
from tests.support.own_trainer import trainer_of

ROWS, BATCH_SIZE = 40, 8


class StockMetric(Regression):
    default_metric = "mae"

    def metrics(self):
        return {"mae": MeanAbsoluteError()}


class OwnLoss(Regression):
    """Its loss does not say what each example adds."""

    default_metric = "loss"

    def loss(self, logits, batch):
        return (logits[:, 0] - batch.tensor(batch.target, logits.dtype)).abs().sum()


class Pairwise(Regression):
    loss_over, default_metric = "batch", "loss"

    def loss(self, logits, batch):
        return (logits - logits.T).abs().sum()


class ByToken(Tagging):
    default_metric = "accuracy"

    def metrics(self):
        return {"accuracy": Accuracy(len(self.labels))}

    def metric_inputs(self, logits, batch):
        return logits, batch.tensor(batch.target, torch.long)


class AlwaysRight(Accuracy):
    def update(self, predicted, true):
        super().update(true, true)


class OwnUpdate(Classification):
    def metrics(self):
        return {"accuracy": AlwaysRight(len(self.labels))}


class OnTheHost(MaskedLM):
    def loss(self, logits, batch):
        assert logits.dtype == torch.float64
        return super().loss(logits, batch)


def data_of(home, name, kind=None, **options):
    rng = random.Random(0)
    rows = [corpus.ROWS[name](rng, number) for number in range(2 * ROWS)]
    val = [*rows[ROWS + 2 :], *rows[:2]]  # so that it is also scored without the rows that training has seen
    task = corpus.TASKS[name] | {"train": rows[:ROWS], "val": val}
    task |= {"kind": f"{__name__}.{kind.__name__}"} if kind else {}
    return package.MultiTaskDataModule(
        {"t": task}, home / "bert", batch_size=BATCH_SIZE, cache_dir=home / "cache", num_workers=0, **options
    )


def counting(monkeypatch, owner, name, counts, applies=lambda *_: True):
    original = getattr(owner, name)

    def counted(*args, **keys):
        counts[name] += applies(*args)
        return original(*args, **keys)

    monkeypatch.setattr(owner, name, counted)


def test_a_run_scores_each_batch_once_for_its_parts_its_unseen_rows_and_its_table(home, tmp_path, monkeypatch):
    data, counts = data_of(home, "places"), Counter()
    for name in ("loss", "metric_inputs", "decode"):
        counting(monkeypatch, type(data.tasks["t"]), name, counts, lambda _, logits, batch: not logits.requires_grad)
    counting(monkeypatch, holdout, "find_groups", counts)
    module, callbacks = package.MultiTaskModule(data), [BestModel(tmp_path), RunFolder(tmp_path)]
    trainer = trainer_of(tmp_path, callbacks=callbacks, max_steps=2, val_check_interval=1, num_sanity_val_steps=0)
    trainer.fit(module, datamodule=data)
    assert len(module.part_scores) == PARTS and "val_unseen" in package.Run(tmp_path).metrics
    batches = 3 * ROWS // BATCH_SIZE  # two validations, and the final scoring
    assert counts == {"loss": batches, "metric_inputs": batches, "decode": batches, "find_groups": 1}


def batch_of(feed, rows):
    return Batch([feed.task.augment(feed.file[row], ("evaluation", row)) for row in rows])


def random_logits(feed):
    """For each row."""
    generator, task = torch.Generator().manual_seed(0), feed.task
    width = task.vocabulary if task.head == "masked_lm" else task.outputs
    sizes = batch_of(feed, range(ROWS)).rows_per_example(task.head)
    return [torch.randn(size, width, generator=generator, dtype=torch.float64) for size in sizes]


def filled(board, feed, logits, order=1):
    for step, rows in list(enumerate(np.arange(ROWS).reshape(-1, BATCH_SIZE).tolist()))[::order]:
        micro = MicroBatch("t", batch_of(feed, rows), 1.0, rows, step, part=0, last=True)
        board.update(micro, torch.cat([logits[row] for row in rows]))
    return board


def by_themselves(feed, logits, rows):
    """The scores of some rows, from the kind's loss and each metric's own `update`."""
    task, loss, weight, metrics = feed.task, 0.0, 0.0, new_metrics(feed.task)
    for own in (rows[start : start + BATCH_SIZE] for start in range(0, len(rows), BATCH_SIZE)):
        batch, of_batch = batch_of(feed, own), torch.cat([logits[row] for row in own])
        loss, weight = loss + float(task.loss(of_batch, batch)), weight + batch.weight
        for metric in metrics.values():
            metric.update(*task.metric_inputs(of_batch, batch))
    return as_scores(
        len(rows), {"loss": loss / weight} | {name: float(each.compute()) for name, each in metrics.items()}
    )


OWN_KINDS = [
    ("amount", StockMetric),
    ("amount", OwnLoss),
    ("amount", Pairwise),
    ("places", ByToken),
    ("colour", OwnUpdate),
]


@pytest.mark.parametrize(("name", "kind"), [*((name, None) for name in corpus.TASKS if name != "flow"), *OWN_KINDS])
def test_a_set_and_each_of_its_parts_score_as_they_would_by_themselves(home, name, kind):
    feed, parts, left_out = data_of(home, name, kind).splits["val"]["t"], np.arange(ROWS) // 2 % PARTS, {0, 13, 22}
    logits, counted = random_logits(feed), [row for row in range(ROWS) if row not in left_out]
    board = filled(Scoreboard(feed.task, Ranks(), Loading(BATCH_SIZE), left_out, parts), feed, logits)
    assert board.compute() == pytest.approx(by_themselves(feed, logits, counted), rel=1e-12)
    wanted = [by_themselves(feed, logits, [row for row in counted if parts[row] == part]) for part in range(PARTS)]
    main = feed.task.metric
    assert [each[main] for each in board.part_scores] == pytest.approx([each[main] for each in wanted], rel=1e-12)


class WithoutTypes(Tagging):
    def metric_inputs(self, logits, batch):
        predicted, true = super().metric_inputs(logits, batch)
        for doc in predicted:
            doc.tags[:], doc.spans = ["O"] * len(doc.tags), []
        return predicted, true


def test_what_a_kind_changes_for_its_metrics_stays_out_of_its_predictions(home):
    feed = data_of(home, "places", WithoutTypes).splits["val"]["t"]
    batch, logits = batch_of(feed, range(ROWS)), torch.cat(random_logits(feed))
    scored = ScoredBatch(feed.task, batch, logits)
    assert scored.inputs[0] != scored.docs == feed.task.decode(logits, batch)


@pytest.mark.parametrize("is_scored", [True, False])
def test_a_micro_batch_does_not_hold_its_logits_for_the_rest_of_its_step(home, is_scored):
    feed = data_of(home, "places").splits["val"]["t"]
    batch, logits = batch_of(feed, range(ROWS)), torch.cat(random_logits(feed))
    if is_scored:
        assert ScoredBatch(feed.task, batch, logits).docs
    else:
        assert predicted_docs(feed.task, HeadOutput(logits, None), batch)
    held = weakref.ref(logits)
    del logits
    assert held() is None


class NoRowCounts(Regression):
    def metric_inputs(self, logits, batch):
        return tuple(side[:0] for side in super().metric_inputs(logits, batch))


def test_a_set_whose_rows_a_kind_all_keeps_from_its_metrics_has_undefined_scores(home):
    feed = data_of(home, "amount", NoRowCounts).splits["val"]["t"]
    scores = filled(Scoreboard(feed.task, Ranks(), Loading(BATCH_SIZE)), feed, random_logits(feed)).compute()
    assert scores["loss"] > 0 and [scores[name] for name in ("pearson", "spearman", "mse")] == [None] * 3


@pytest.mark.parametrize("name", ["amount", "cloze"])
def test_under_exact_the_ranks_exchange_once_and_the_order_of_the_batches_changes_no_bit(home, monkeypatch, name):
    feed, counts = data_of(home, name).splits["val"]["t"], Counter()
    counting(monkeypatch, Ranks, "all_gather", counts)
    boards = [Scoreboard(feed.task, Ranks(), Loading(BATCH_SIZE, exact=2), (), np.arange(ROWS) % PARTS) for _ in "ab"]
    first, second = (
        filled(board, feed, random_logits(feed), order) for board, order in zip(boards, (1, -1), strict=True)
    )
    assert first.compute() == second.compute() and first.part_scores == second.part_scores
    assert counts == {"all_gather": 2}


def test_masked_lm_copies_a_few_numbers_for_each_mask_unless_a_subclass_or_an_observer_needs_all(home, monkeypatch):
    def scored(kind, *observers):
        data, counts = data_of(home, "cloze", kind), Counter()
        scorer = Scorer(package.MultiTaskModule(data).network.eval(), Loading(BATCH_SIZE))
        with monkeypatch.context() as patch:
            counting(patch, torch.Tensor, "cpu", counts, torch.Tensor.numel)
            scores = scorer.scores({"val": data.splits["val"]}, observers)["val"]["t"]
        feed = data.splits["val"]["t"]
        return scores, counts["cpu"] / feed.file.weights.sum(), feed.task.vocabulary

    (scores, copied, vocabulary), (of_subclass, copied_for_subclass, _), types = scored(None), scored(OnTheHost), set()
    assert copied == 2 and copied_for_subclass >= vocabulary
    assert scores == pytest.approx(of_subclass, rel=1e-6)
    assert scored(None, lambda split, batch, output: types.add(output.logits.dtype))[1] == 2 + vocabulary
    assert types == {torch.float64}


def test_masked_lm_scores_the_smoothed_loss_that_it_trains_on(home):
    feed = data_of(home, "cloze").splits["val"]["t"]
    feed.task.spec = feed.task.spec.model_copy(update={"label_smoothing": 0.2})
    batch, logits = batch_of(feed, range(ROWS)), torch.cat(random_logits(feed))
    scored, trained = feed.task.loss(logits, batch), feed.task.loss(logits.clone().requires_grad_(), batch)
    assert float(scored) == pytest.approx(float(trained.detach()), rel=1e-12)


def test_by_default_a_validation_costs_no_more_than_the_steps_since_the_last(lockstep, tmp_path):
    rng = random.Random(0)
    large = corpus.write_rows(tmp_path / "val.jsonl", [corpus.ROWS["colour"](rng, number) for number in range(400)])

    def epochs_between(*keys):
        keys = ("trainer.check_val_every_n_epoch=auto", "trainer.max_epochs=20", *keys)
        job = lockstep.job(lockstep.tasks("colour"), *keys)
        return job.val_every / job.plan.epoch_steps

    rows, val = len(corpus.rows("colour", "train")), f"tasks.colour.val={large}"
    assert epochs_between() == 1 and (epochs_between(val) - 1) * 3 * rows < 400 <= epochs_between(val) * 3 * rows
    for key in ("trainer.limit_val_batches=2", "trainer.check_val_every_n_epoch=1", "early_stopping.patience=2"):
        assert epochs_between(val, key) == 1
