"""An earlier run saved no table for `lockstep abstain`. Its table of scored rows may serve."""

from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from lockstep.files import read_json
from lockstep.storage.manifest import read_manifest


def from_scored_rows(run_dir: Path, task: str) -> tuple[np.ndarray, ...] | None:
    """The columns of `Answers`. None if a fit would need what that table lacks: out-of-scope texts, or seen rows."""
    record, path = read_manifest(run_dir / "model")["tasks"][task], run_dir / "predictions" / "val" / f"{task}.parquet"
    lacks_rows = record["spec"].get("out_of_scope") or task in read_json(run_dir / "metrics.json").get("val_unseen", ())
    if lacks_rows or not path.is_file() or "confidence" not in pq.read_schema(path).names:
        return None
    table = pq.read_table(path, columns=["confidence", "truth", "prediction"])
    confidence, truth, prediction = (column.to_numpy() for column in table.columns)
    sources = np.array((record.get("calibration") or {}).get("fingerprints", []))
    return confidence, truth == prediction, confidence, np.ones(len(truth), bool), sources  # copies have one confidence
