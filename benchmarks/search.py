"""An embedding model on XQuAD and a reranker on WikiQA, by Lockstep and by sentence-transformers.

  python -m benchmarks.search --data data

Both sides get the same encoder, pairs, batch size, steps, dropout and peak rate, and their own defaults otherwise.
Their predictions are scored by ir-measures. The time is that of the training steps.
"""

import argparse
import csv
import json
import statistics
import tempfile
from collections import defaultdict
from itertools import groupby
from pathlib import Path

import ir_measures
import numpy as np
import torch
from datasets import Dataset
from lightning.pytorch import Trainer
from sentence_transformers import (
    CrossEncoder,
    CrossEncoderTrainer,
    CrossEncoderTrainingArguments,
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.cross_encoder.losses import ListNetLoss
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

import lockstep
from benchmarks.hf_trainer import Clock
from lockstep.callbacks import TrainingLog
from lockstep.distributed.allocator import reuse_freed_memory

MAX_LENGTH, HELD_OUT_ARTICLES = 128, 12
XQUAD = {"batch": 32, "steps": 84}
WIKIQA = {"batch": 8, "steps": 110}


def xquad(data: Path) -> list[list[dict]]:
    articles = json.loads((data / "xquad_en" / "xquad.en.json").read_text())["data"]
    return [
        [
            {"q": qa["question"], "p": each["context"]}
            for one in part
            for each in one["paragraphs"]
            for qa in each["qas"]
        ]
        for part in (articles[:-HELD_OUT_ARTICLES], articles[-HELD_OUT_ARTICLES:])
    ]


def wikiqa(data: Path, split: str) -> list[dict]:
    with (data / "wikiqa" / f"{split}.tsv").open(encoding="utf-8") as file:
        rows = csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
        lists = [list(own) for _, own in groupby(rows, key=lambda row: row["id"])]
    return [
        {"q": own[0]["question"], "p": [row["sentence"] for row in own], "label": [int(row["label"]) for row in own]}
        for own in lists
    ]


def retrieval_score(encode, rows: list[dict]) -> float:
    passages = sorted({row["p"] for row in rows})
    vectors = [torch.as_tensor(np.array(encode(texts))) for texts in ([row["q"] for row in rows], passages)]
    cosines = torch.nn.functional.normalize(vectors[0]) @ torch.nn.functional.normalize(vectors[1]).T
    grades = {str(i): {str(passages.index(row["p"])): 1} for i, row in enumerate(rows)}
    return measured(ir_measures.nDCG @ 10, grades, cosines.tolist())


def reranking_score(relevance, rows: list[dict]) -> float:
    grades = {str(i): {str(k): grade for k, grade in enumerate(row["label"])} for i, row in enumerate(rows)}
    return measured(ir_measures.AP, grades, [relevance(row["q"], row["p"]) for row in rows])


def measured(measure, grades: dict, scores: list) -> float:
    run = {str(i): {str(k): float(score) for k, score in enumerate(own)} for i, own in enumerate(scores)}
    return ir_measures.calc_aggregate([measure], grades, run)[measure]


def ours(kind: str, rows: list[dict], size: dict, options: argparse.Namespace, seed: int, folder: Path):
    task = {"kind": kind, "train": rows, "text": ["q", "p"]}
    data = lockstep.MultiTaskDataModule(
        {"t": task}, options.encoder, batch_size=size["batch"], max_length=MAX_LENGTH, seed=seed, cache_dir=folder
    )
    model, log = lockstep.MultiTaskModule(data, lr=options.lr, dropout=None), TrainingLog()
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    Trainer(max_steps=size["steps"], gradient_clip_val=0.1, limit_val_batches=0, callbacks=[log], **quiet).fit(
        model, data
    )
    model.save(folder / kind)
    return lockstep.load(folder / kind), log.seconds / size["steps"]


def theirs(model, trainer, arguments, loss, rows: list[dict], size: dict, lr: float, seed: int, folder: Path, **keys):
    keys |= {"per_device_train_batch_size": size["batch"], "max_steps": size["steps"], "warmup_steps": 0.1}
    keys |= {"learning_rate": lr, "seed": seed, "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    clock = Clock({1, size["steps"]})
    trainer(model, arguments(str(folder), **keys), Dataset.from_list(rows), loss=loss, callbacks=[clock]).train()
    return (clock.times[1] - clock.times[0]) / (size["steps"] - 1)


def one_seed(options: argparse.Namespace, seed: int, folder: Path):
    """Yields each row's name, score and seconds per step."""
    train, val = xquad(options.data)
    model, seconds = ours("embedding", train, XQUAD, options, seed, folder)
    score = retrieval_score(lambda texts: [each["prediction"] for each in model.predict("t", texts)], val)
    yield "XQuAD nDCG@10, Lockstep", score, seconds
    other = SentenceTransformer(options.encoder)
    other.max_seq_length = MAX_LENGTH
    classes = (SentenceTransformerTrainer, SentenceTransformerTrainingArguments, MultipleNegativesRankingLoss(other))
    seconds = theirs(other, *classes, train, XQUAD, options.lr, seed, folder, batch_sampler="no_duplicates")
    yield "XQuAD nDCG@10, sentence-transformers", retrieval_score(other.encode, val), seconds

    train, val = wikiqa(options.data, "train"), wikiqa(options.data, "test")
    model, seconds = ours("ranking", train, WIKIQA, options, seed, folder)
    score = reranking_score(lambda query, texts: model.predict("t", [(query, texts)])[0]["relevance"], val)
    yield "WikiQA MAP, Lockstep", score, seconds
    torch.manual_seed(seed)
    other = CrossEncoder(options.encoder, num_labels=1, max_length=MAX_LENGTH)
    classes = (CrossEncoderTrainer, CrossEncoderTrainingArguments, ListNetLoss(other))
    seconds = theirs(other, *classes, train, WIKIQA, options.lr, seed, folder)
    score = reranking_score(lambda query, texts: other.predict([(query, text) for text in texts]), val)
    yield "WikiQA MAP, sentence-transformers", score, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="the folder of xquad_en/ and wikiqa/")
    parser.add_argument("--encoder", default="google/bert_uncased_L-2_H-128_A-2")
    parser.add_argument("--lr", type=float, default=2e-4)
    parser.add_argument("--seeds", type=int, default=3)
    options, results = parser.parse_args(), defaultdict(list)
    reuse_freed_memory()  # for both sides
    for seed in range(options.seeds):
        with tempfile.TemporaryDirectory() as folder:
            for name, *figures in one_seed(options, seed, Path(folder)):
                results[name].append(figures)
    print("| | Score | Time per step |\n| --- | ---: | ---: |")
    for name, runs in results.items():
        scores, seconds = zip(*runs, strict=True)
        score = f"{np.mean(scores):.3f} ± {np.std(scores, ddof=1):.3f}"
        print(f"| {name} | {score} | {statistics.median(seconds) * 1000:.0f} ms |")


if __name__ == "__main__":
    main()
