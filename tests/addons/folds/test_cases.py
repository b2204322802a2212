"""Folds of files with many copies, or with a label that has one row."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from tests.support.feeds import CASES


def cross_validate(lockstep, case, *options):
    """The run, its table with each row's text, and its suspects."""
    options = f"task={CASES / case / 'task.yaml'}", "folds=3", "model.dropout=0", *options
    run = lockstep.train(*options, "optim.lr=5e-3", "optim.head_lr_factor=3", cwd=CASES / case)
    table = pd.read_parquet(run.dir / "predictions" / "val" / "topic.parquet")
    table["text"] = pd.read_csv(CASES / case / "train.csv")["text"]
    return run, table, pd.read_csv(run.dir / "suspects.csv")


def test_copies_count_as_one_text_in_the_interval_and_among_the_suspects(lockstep):
    run, table, suspects = cross_validate(lockstep, "oversampled_folds", "trainer.max_steps=15")
    texts = table.groupby("text")["wrong"].agg(["sum", "size"])
    sides = texts["sum"], texts["size"]

    def accuracy(wrong, rows, axis):
        return 1 - wrong.sum(axis) / rows.sum(axis)

    expected = stats.bootstrap(sides, accuracy, paired=True, method="percentile", rng=0).confidence_interval
    found = run.metrics["intervals"]["val"]["topic"]["accuracy"]
    assert found == pytest.approx(expected, abs=0.08) and np.ptp(found) == pytest.approx(np.ptp(expected), rel=0.2)
    assert suspects["text"].is_unique and texts["size"][suspects["text"]].max() >= 10


def test_a_label_that_the_fold_never_trained_on_is_not_judged(lockstep):
    _, table, suspects = cross_validate(lockstep, "rare_class_folds", "trainer.max_steps=10")
    (rare,) = table.drop_duplicates("truth", keep=False).itertuples()
    assert rare.wrong and np.exp(-rare.loss) < 0.5 and rare.line not in suspects["line"].tolist()
