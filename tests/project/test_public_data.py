"""Real public data with a real, tiny encoder."""

import csv
import json

import pytest

from tests.support import corpus
from tests.support.needs import PUBLIC_DATA

pytestmark = pytest.mark.download

REAL = (f"data.root={PUBLIC_DATA}", "model=tiny", "trainer.accelerator=cpu")
EMOTIONS = {"kind": "multilabel", "text": 0, "label": 1}
TASKS = {  # the task, and its rows for training and for validation
    "intent": (
        {"kind": "classification", "label": "category"},
        "banking77/train.csv",
        "banking77/test.csv",
        10003,
        3080,
    ),
    "emotions": (EMOTIONS, "goemotions/train.tsv", "goemotions/dev.tsv", 43410, 5426),
    "ner": ({"kind": "tagging"}, "wnut17/wnut17train.conll", "wnut17/emerging.dev.conll", 3394, 1009),
    "pos": ({"kind": "tagging"}, "ud_english_ewt/*dev.conllu", "ud_english_ewt/*test.conllu", 2001, 2077),
    "xquad": ({"kind": "qa"}, "xquad_en/xquad.en.json", 0.1, 1071, 119),  # whole contexts
    "wiki": ({"kind": "mlm"}, "wikitext2/test.txt", 0.02, 2833, 58),  # with all copies of a line
    "reviews": ({"kind": "classification"}, "review_polarity", 0.1, 720, 80),
}
GLUE = {"cola": (8551, 1043), "sst2": (67349, 872), "mrpc": (3668, 408), "rte": (2490, 277), "stsb": (5749, 1500)}


@pytest.mark.addon("multilabel", "qa")
@pytest.mark.public_data
def test_every_set_trains_with_its_published_counts(lockstep, tmp_path):
    tasks = {name: task | {"train": train, "val": val} for name, (task, train, val, *_) in TASKS.items()}
    chosen = f"task=[{corpus.write_tasks(tmp_path / 'public.yaml', tasks)},{','.join(GLUE)}]"
    options = ("mixing=round_robin", "trainer.max_steps=12", "trainer.limit_val_batches=0")
    run = lockstep.run("train", *REAL, chosen, *options, run_dir=tmp_path / "run")
    table = {line.split()[0]: line.split() for line in run.output.split("Scores of")[0].splitlines() if line}
    for name, (train, val) in ({name: entry[3:] for name, entry in TASKS.items()} | GLUE).items():
        assert (table[name][2], run.metrics["val"][name]["examples"], run.audit["steps"][name]) == (
            f"{train:,}",
            val,
            1,
        )
        assert run.metrics["val"][name]["loss"] > 0


def test_the_shipped_mix_learns_on_four_ranks_with_no_warning(lockstep, tmp_path):
    run = lockstep.run("train", "task=mixed", "model=tiny", "trainer.devices=4", "debug=fast", run_dir=tmp_path / "a")
    assert len(run.audit["ranks"]) == 4 and "warn" not in run.output.lower() and ".py:" not in run.output
    scores = lockstep.run("train", "task=mixed", "model=tiny", run_dir=tmp_path / "b").metrics["val"]
    assert scores["intent"]["accuracy"] > 0.7 and scores["ner"]["f1"] > 0.4 and scores["similarity"]["pearson"] > 0.5


@pytest.mark.public_data
def test_the_reviews_recipe_reads_long_texts(lockstep, tmp_path):
    with (tmp_path / "reviews.csv").open("w", newline="") as file:
        rows = [(path.read_text(), path.parent.name) for path in PUBLIC_DATA.glob("review_polarity/*/cv00*")]
        csv.writer(file).writerows([("review", "sentiment"), *rows])
    run = lockstep.run(
        "train", "experiment=reviews", "model=tiny", "trainer.max_steps=1", run_dir=tmp_path / "r", cwd=tmp_path
    )
    assert run.audit["ranks"][0]["tokens"] > 18 * 512


@pytest.mark.addon("evaluate")
@pytest.mark.public_data
@pytest.mark.deepspeed
def test_streamed_masked_lm_under_deepspeed(lockstep, tmp_path):
    files = ("tasks.mlm.train=wikitext2/test.txt", "tasks.mlm.val=wikitext2/valid.txt")
    layout = ("strategy=deepspeed", "trainer.devices=2", "data.num_workers=2")
    budget = ("trainer.max_steps=40", "data.batch_size=16", "trainer.limit_val_batches=2")
    run = lockstep.run("train", "experiment=mlm_stream", *REAL, *files, *layout, *budget, run_dir=tmp_path / "run")
    with (run.dir / "csv" / "metrics.csv").open() as file:
        losses = [float(row["train/mlm/loss"]) for row in csv.DictReader(file) if row["lr"]]
    assert losses[-1] < losses[0] - 0.1
    loads = [rank["tokens"] for rank in run.audit["ranks"]]
    assert max(loads) < 1.1 * min(loads)
    lockstep.run("evaluate", f"output={tmp_path / 'alone.json'}", run_dir=run.dir)
    alone = json.loads((tmp_path / "alone.json").read_text())["val"]["mlm"]
    assert run.metrics["val"]["mlm"]["examples"] == alone["examples"] == 3760 - 1299
    assert run.metrics["val"]["mlm"]["loss"] == pytest.approx(alone["loss"], abs=1e-6)
