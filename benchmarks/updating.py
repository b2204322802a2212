"""Add WNUT-17 to a Banking77 model, and compare LoRA with full training.

  python -m benchmarks.updating keep --data data --folder outputs/keep model=tiny
  python -m benchmarks.updating lora --data data --folder outputs/lora

Further key=value arguments go to every run. Finished runs in the folder are reused.
"""

import argparse
import json
from pathlib import Path
from statistics import fmean

from benchmarks.measuring import TRAIN, measure

BANKING = ["experiment=three", "~tasks.ner", "~tasks.similarity", "trainer.max_steps=null", "model=minilm"]
WNUT = ["experiment=three", "~tasks.intent", "~tasks.similarity", "trainer.max_steps=null", "model=minilm"]
UPDATES = {
    "frozen encoder": ["model.freeze=true"],
    "no protection": ["protection.rehearse=false", "protection.weight=0"],
    "protected, without Banking77's texts": ["protection.rehearse=false"],
    "protected, with them": [],
}


def train(options: argparse.Namespace, name: str, *words: str):
    run = options.folder.absolute() / name
    common = [f"data.root={options.data.absolute()}", "trainer.check_val_every_n_epoch=null", f"run_dir={run}"]
    cost = measure([*TRAIN, *words, *common, *options.overrides])
    return run, json.loads((run / "metrics.json").read_text())["val"], cost


def keep(options: argparse.Namespace) -> None:
    first, scores, _ = train(options, "first", *BANKING)
    print("| | Banking77 accuracy | WNUT-17 F1 |\n| --- | ---: | ---: |")
    print(f"| before | {scores['intent']['accuracy']:.4f} | |")
    for number, (name, words) in enumerate(UPDATES.items()):
        update = [*WNUT, f"init_from={first}", "keep_tasks=true", *words]
        runs = [train(options, f"update-{number}-{seed}", *update, f"seed={seed}")[1] for seed in range(3)]
        old, new = fmean(run["intent"]["accuracy"] for run in runs), fmean(run["ner"]["f1"] for run in runs)
        print(f"| {name} | {old:.4f} | {new:.4f} |", flush=True)


def lora(options: argparse.Namespace) -> None:
    print("| | Accuracy | Training | Peak memory | Checkpoint |\n| --- | ---: | ---: | ---: | ---: |")
    for name, rank in (("full", "null"), ("LoRA, rank 8", 8)):
        run, scores, cost = train(options, f"rank-{rank}", *BANKING, f"model.lora.rank={rank}")
        seconds = json.loads((run / "audit.json").read_text())["train_s"]
        size = (run / "checkpoints" / "last.ckpt").stat().st_size / 2**20
        costs = f"{seconds:.0f} s | {cost.peak_mb:,.0f} MB | {size:.0f} MB"
        print(f"| {name} | {scores['intent']['accuracy']:.4f} | {costs} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["keep", "lora"])
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--data", type=Path, required=True, help="the folder of banking77/ and wnut17/")
    parser.add_argument("--folder", type=Path, required=True, help="where the runs are kept")
    options = parser.parse_intermixed_args()
    (keep if options.what == "keep" else lora)(options)


if __name__ == "__main__":
    main()
