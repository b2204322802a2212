"""The memory and the time that one row of 990,000 characters takes, with the tiny encoder and the default settings.

python -m benchmarks.long_row
"""

import json
import random
import sys
import tempfile
from pathlib import Path

from benchmarks.measuring import TRAIN, measure
from tests.support import corpus

CHARACTERS = 990_000


def rows(kind: str) -> list[dict]:
    """A long row and a short one. A row's line in the file, tags and all, stays under the limit for a line."""
    words = random.Random(0).choices(corpus.WORDS, k=CHARACTERS // 3)
    text = " ".join(words)[:CHARACTERS]
    if kind == "tagging":
        count = len(text.split())
        return [{"text": text, "label": " ".join(["B-X"] + ["O"] * (count - 1))}, {"text": "a cat", "label": "O B-X"}]
    if kind == "qa":
        answer = [{"text": words[0], "answer_start": 0}]
        return [{"question": "where?", "context": each, "answers": answer} for each in (text, text[:50])]
    if kind == "classification":
        return [{"text": text, "label": "long"}, {"text": "a red cat", "label": "short"}]
    return [{"text": text}, {"text": "a red cat"}]


def main() -> None:
    print("| Kind | Training and validation | Prediction |\n| --- | ---: | ---: |")
    for kind in ("classification", "tagging", "qa", "mlm"):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (file := folder / "rows.json").write_text(json.dumps(rows(kind)))
            task = {"kind": kind, "train": str(file), "val": str(file)}
            tasks, run = corpus.write_tasks(folder / "tasks.yaml", {"long": task}), f"run_dir={folder}/run"
            cache = {"LOCKSTEP_CACHE": f"{folder}/cache"}
            trained = measure([*TRAIN, f"task={tasks}", "model=tiny", "trainer.max_steps=1", run], **cache)
            predicted = measure([sys.executable, "-m", "src.predict", run, f"input={file}"], **cache)
        costs = (f"{cost.peak_mb:,.0f} MB, {cost.seconds:.0f} s" for cost in (trained, predicted))
        print(f"| {kind} | {' | '.join(costs)} |", flush=True)


if __name__ == "__main__":
    main()
