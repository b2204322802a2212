"""The host's share of a step on the fused kernels, beside a bare Lightning step. It needs Triton, but no GPU.

  python -m benchmarks.host_share
  python -m benchmarks.host_share --cases mixed classification --rows 256 --profile
  PYTHONPATH=another_checkout/src python benchmarks/host_share.py

A GPU works while the host prepares the next step, so the slower of the two sets the speed. The figure is the main
thread's mean CPU time per step, in the Trainer that `src.train` builds: with its callbacks and logger, a loader worker,
the heads, the losses and the fused optimizer. Only the encoder's passes, which a GPU replays as graphs, and Triton's
launches are replaced by no-ops. The encoder has bert-base's 12 layers, and so as many tensors, but is 16 wide, so that
little arithmetic is counted. That of the heads and losses is counted, though a GPU would take it over. What only a GPU
run pays is not: autocast, and the driver's time for each operator and upload. So those two are counted by number,
without views. Validating and saving are left out. A GPU run has up to four workers, which share the worker's time. The
one worker here is often the slower, and a step that follows a wait runs on cold caches. So use an idle machine.

The bare step trains one linear layer with AdamW on ready batches, with no callback, logger or progress bar. It is timed
before and after each row, so that a machine whose speed drifts treats both alike.
"""

import argparse
import cProfile
import csv
import gc
import json
import logging
import multiprocessing
import os
import pstats
import re
import tempfile
import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import cycle, islice
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import BertConfig, BertModel, PreTrainedTokenizerFast

import lockstep
from lockstep import training
from lockstep.addons.kernels import adamw
from lockstep.addons.kernels.choosing import attach
from lockstep.addons.kernels.feature import FusedKernels
from lockstep.addons.kernels.stack import Stack
from lockstep.config.checking import settings_of
from lockstep.distributed.allocator import reuse_freed_memory
from lockstep.distributed.ranks import Ranks
from lockstep.tasks.batch import Batch
from lockstep.terminal import quiet_libraries

EXAMPLES = Path(lockstep.__file__).parent / "examples"
WIDTH, LAYERS = 16, 12
BUDGET = 32_768  # tokens in a micro-batch, as under speed=gpu
FILE_ROWS = 2560  # the example data is repeated to this many rows, so that all batches are full
WARM_STEPS, COUNTED_STEPS = 10, 6
NO_LAUNCH = ("_unsafe_view", "promote_types")  # nor has any other view
TASKS = {
    "classification": {"kind": "classification", "train": "intent"},
    "regression": {"kind": "regression", "train": "similarity", "text": ["sentence1", "sentence2"], "label": "score"},
    "tagging": {"kind": "tagging", "train": "ner"},
    "mlm": {"kind": "mlm", "train": "intent"},
    "multilabel": {"kind": "multilabel", "train": "topics"},
    "spans": {"kind": "spans", "train": "repairs"},
    "qa": {"kind": "qa", "train": "questions"},
    "embedding": {"kind": "embedding", "train": "similarity", "text": ["sentence1", "sentence2"]},
    "ranking": {"kind": "ranking", "train": "choices", "text": ["text", "a", "b", "c"]},
    "relations": {"kind": "relations", "joins": "spans"},
    "status": {"kind": "classification", "joins": "spans", "label": "status"},
}
CASES = {  # the first two have the tasks and the data of task=mixed and task=repairs
    "mixed": ["classification", "tagging", "regression"],
    "repairs": ["spans", "relations", "status"],
    **{name: [name] for name, task in TASKS.items() if "joins" not in task},
}


def example_rows() -> dict[str, list[dict[str, Any]]]:
    """The shipped example data, and rows made from it for the kinds that have none."""
    intent = list(csv.DictReader((EXAMPLES / "intent/train.csv").read_text().splitlines()))
    similarity = list(csv.DictReader((EXAMPLES / "similarity/train.tsv").read_text().splitlines(), delimiter="\t"))
    repairs = [json.loads(line) for line in (EXAMPLES / "repairs/train.jsonl").read_text().splitlines()]
    ner = []
    for sentence in (EXAMPLES / "ner/train.conll").read_text().strip().split("\n\n"):
        words, tags = zip(*(line.split("\t") for line in sentence.splitlines()), strict=True)
        ner.append({"text": words, "label": tags})
    topics, questions = [], []
    for row in filter(lambda row: row["entities"], repairs):
        topics.append({"text": row["text"], "label": [row["status"], row["entities"][0]["label"]]})
        label, start, end = (row["entities"][0][key] for key in ("label", "start_offset", "end_offset"))
        answers = [{"text": row["text"][start:end], "answer_start": start}]
        questions.append({"question": f"Which {label}?", "context": row["text"], "answers": answers})
    choices = [
        {"text": row["sentence1"], "label": 0}
        | {key: similarity[number - back]["sentence2"] for back, key in enumerate("abc")}
        for number, row in enumerate(similarity)
    ]
    shipped = {"intent": intent, "similarity": similarity, "repairs": repairs, "ner": ner}
    return shipped | {"topics": topics, "questions": questions, "choices": choices}


def write_inputs(folder: Path) -> None:
    """A file for each data set, and a narrow BERT with a token for each of their words."""
    words: set[str] = set()
    for name, rows in example_rows().items():
        lines = [json.dumps(row, ensure_ascii=False) + "\n" for row in rows]
        (folder / f"{name}.jsonl").write_text("".join(islice(cycle(lines), FILE_ROWS)))
        words.update(re.findall(r"\w+|[^\w\s]", "".join(lines)))
    special = {f"{name}_token": f"[{name.upper()}]" for name in ("pad", "unk", "cls", "sep", "mask")}
    vocabulary = {word: number for number, word in enumerate([*special.values(), *sorted(words)])}
    core = Tokenizer(models.WordLevel(vocabulary, "[UNK]"))
    core.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    templates = "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1"
    core.post_processor = processors.TemplateProcessing(*templates, [("[CLS]", 2), ("[SEP]", 3)])
    inputs = ["input_ids", "token_type_ids", "attention_mask"]
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, model_input_names=inputs, **special)
    tokenizer.save_pretrained(folder / "encoder")
    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_attention_heads": 1, "num_hidden_layers": LAYERS}
    torch.manual_seed(0)
    BertModel(BertConfig(vocab_size=len(vocabulary), **sizes)).save_pretrained(folder / "encoder")


class UntriedKernels(FusedKernels):
    """Passes that do nothing would fail the kernels' trial."""

    def choose_kernels(self, module: Any, encoder: Any) -> None:
        self._passes = [attach(encoder, torch.float32)]


@contextmanager
def without_device_work() -> Iterator[None]:
    hidden = torch.randn(BUDGET, WIDTH)

    def forward(stack: Stack, inputs: torch.Tensor, mode: Any) -> torch.Tensor:
        return hidden[: inputs.shape[1]]

    def backward(stack: Stack, gradient: torch.Tensor) -> Iterator[None]:
        yield from [None] * (len(stack.stages) + 1)

    launches = defaultdict(lambda: lambda *arguments, **keywords: None)
    with mock.patch.multiple(Stack, forward=forward, backward=backward), mock.patch.object(adamw, "update", launches):
        yield


class Finished(Exception):
    """Ends a run before it saves and scores its model."""


class CountsOperators(TorchDispatchMode):
    def __init__(self, counts: Counter[str]) -> None:
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if operator.namespace == "aten" and not (operator.is_view or operator.__name__.startswith(NO_LAUNCH)):
            self.counts[str(operator)] += 1
        return operator(*arguments, **(keywords or {}))


def worker_time() -> float:
    return sum(sum(psutil.Process(each.pid).cpu_times()[:2]) for each in multiprocessing.active_children())


class Meter(Callback):
    """Times `steps` steps after the warm-up. Counting slows a step, so that has further steps of its own."""

    def __init__(self, steps: int, profile: cProfile.Profile | None = None) -> None:
        self.steps, self.profile, self.ms, self.worker_ms, self.uploads = steps, profile, 0.0, 0.0, 0
        self.operators: Counter[str] = Counter()
        self._counting = ExitStack()

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        done = trainer.global_step - WARM_STEPS
        if done == 0:
            if self.profile:
                self.profile.enable()
            self._worker_start, self._start = worker_time(), time.thread_time()
        elif done == self.steps:
            self.ms = (time.thread_time() - self._start) * 1000 / self.steps
            self.worker_ms = (worker_time() - self._worker_start) * 1000 / self.steps
            if self.profile:
                self.profile.disable()
            upload = mock.patch.object(Batch, "tensor", autospec=True, side_effect=Batch.tensor)
            self._upload = self._counting.enter_context(upload)
            self._counting.enter_context(CountsOperators(self.operators))
        elif done == self.steps + COUNTED_STEPS:
            self.uploads = self._upload.call_count
            self._counting.close()
            raise Finished


class Bare(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(WIDTH, 2)

    def training_step(self, batch: Any, batch_idx: int) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(self.layer(batch[0]), batch[1])

    def configure_optimizers(self) -> Any:
        return torch.optim.AdamW(self.parameters())


def bare_step(steps: int = 1000) -> float:
    gc.collect()  # of the last run, which would make the baseline look slow
    meter, batch = Meter(steps), (torch.randn(32, WIDTH), torch.randint(2, [32]))
    off = dict.fromkeys(["logger", "enable_progress_bar", "enable_checkpointing", "enable_model_summary"], False)
    batches = torch.utils.data.DataLoader([batch] * (WARM_STEPS + steps + COUNTED_STEPS), batch_size=None)
    with suppress(Finished):
        Trainer(accelerator="cpu", max_epochs=1, callbacks=[meter], **off).fit(Bare(), batches)
    return meter.ms


def lockstep_step(folder: Path, case: str, rows: int, meter: Meter) -> None:
    tasks = {name: dict(TASKS[name]) for name in CASES[case]}
    for task in tasks.values():
        if "train" in task:
            task["train"] = str(folder / f"{task['train']}.jsonl")
    data = {"batch_size": rows, "micro_batch_tokens": BUDGET, "num_workers": 1, "cache_dir": str(folder / "cache")}
    settings = settings_of(
        tasks,
        run_dir=tempfile.mkdtemp(dir=folder),
        model={"encoder": str(folder / "encoder")},
        data=data,
        trainer={"accelerator": "cpu", "max_steps": WARM_STEPS + meter.steps + COUNTED_STEPS + 20},
        features={"kernels": {"_target_": f"{__name__}.UntriedKernels"}},
    )
    job = training.build(settings)
    gc.collect()  # of the earlier runs, or a few steps would pay for that
    job.folder.claim(Ranks())
    job.trainer.callbacks.append(meter)
    with without_device_work(), suppress(Finished):
        job.trainer.fit(job.model, datamodule=job.data)
    job.data.teardown("fit")
    job.folder.release()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rows", nargs="+", type=int, default=[32, 256], help="in a batch")
    parser.add_argument("--steps", type=int, default=100, help="that are timed")
    parser.add_argument("--profile", action="store_true", help="also show the functions and operators; it is slower")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    quiet_libraries()
    warnings.simplefilter("ignore")
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    torch.set_num_threads(1)
    reuse_freed_memory()
    with tempfile.TemporaryDirectory() as folder:
        write_inputs(Path(folder))
        print("| Step | Rows | Host ms | Bare step, ms | Ratio | Operators | Uploads | Worker ms |")
        print("| --- |" + " ---: |" * 7)
        after = bare_step()
        for case in options.cases:
            for rows in options.rows:
                meter = Meter(options.steps, cProfile.Profile() if options.profile else None)
                lockstep_step(Path(folder), case, rows, meter)
                before, after = after, bare_step()
                bare = (before + after) / 2
                print(
                    f"| {case} | {rows} | {meter.ms:.1f} | {bare:.2f} | {meter.ms / bare:.1f}",
                    f"| {meter.operators.total() / COUNTED_STEPS:,.0f} | {meter.uploads / COUNTED_STEPS:.0f}",
                    f"| {meter.worker_ms:.1f} |",
                    flush=True,
                )
                if meter.profile:
                    pstats.Stats(meter.profile).strip_dirs().sort_stats("cumulative").print_stats(120)
                    print({name: round(count / COUNTED_STEPS, 1) for name, count in meter.operators.most_common()})


if __name__ == "__main__":
    main()
