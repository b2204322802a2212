"""A cross-validation whose first fold was dealt in another way, as by an earlier release."""

import json
import shutil

import numpy as np
import pandas as pd

from lockstep.row_mask import RowMask
from tests.data.test_holdout import numbered
from tests.support import corpus

ROWS, FOLDS = 30, 3


def held_out(run_dir, fold):
    manifest = json.loads((run_dir / f"fold-{fold}/model/tasks.json").read_text())
    return RowMask(manifest["tasks"]["t"]["decided"]["held_out"]).mask(ROWS)


def deal_otherwise(run_dir, fold):
    """Returns the fold's rows, which are as many as before."""
    file, rows = run_dir / f"fold-{fold}/model/tasks.json", np.roll(held_out(run_dir, fold), 1)
    manifest = json.loads(file.read_text())
    manifest["tasks"]["t"]["decided"]["held_out"] = RowMask.of(rows).text
    file.write_text(json.dumps(manifest))
    (run_dir / "metrics.json").unlink()
    return rows


def test_the_later_folds_share_the_rows_that_are_left(lockstep, tmp_path):
    task = {"kind": "classification", "train": str(corpus.write_rows(tmp_path / "rows.jsonl", numbered(ROWS)))}
    words = corpus.task_override(tmp_path, {"t": task}), f"folds={FOLDS}", "trainer.max_steps=1"
    run_dir = lockstep.train(*words).dir
    first = deal_otherwise(run_dir, 0)
    for fold in range(1, FOLDS):
        shutil.rmtree(run_dir / f"fold-{fold}")

    lockstep.train(*words, run_dir=run_dir)
    masks = np.stack([held_out(run_dir, fold) for fold in range(FOLDS)])
    assert (masks[0] == first).all() and (masks.sum(0) == 1).all() and set(masks.sum(1)) == {ROWS // FOLDS}
    assert pd.read_parquet(run_dir / "predictions/val/t.parquet")["fold"].tolist() == masks.argmax(0).tolist()

    deal_otherwise(run_dir, 1)
    refused = lockstep.train(*words, run_dir=run_dir, ok=False)
    assert "do not hold out each row once" in refused.output and "Traceback" not in refused.output
