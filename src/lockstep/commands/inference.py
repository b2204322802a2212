"""One rank's part of `evaluate` and `predict`."""

import logging
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from lockstep.commands.evaluate import EvaluateSettings
from lockstep.commands.predict import PredictSettings
from lockstep.commands.saved import SavedSettings, check_output
from lockstep.data.cache import Cache
from lockstep.data.loading import Loading
from lockstep.data.prepare import Preparer
from lockstep.data.unlabelled import FORMAT_KEYS
from lockstep.distributed.exact import reproducible_kernels
from lockstep.distributed.layout import Layout
from lockstep.distributed.ranks import Ranks
from lockstep.distributed.stall_timer import StallTimer
from lockstep.errors import InputError
from lockstep.evaluation.scoring import Scorer
from lockstep.files import write_json
from lockstep.mixing.steps import map_in_workers
from lockstep.model.inference import AnyNetwork
from lockstep.model.network import Network
from lockstep.predict.answering import Encoded, answer, check_top_k, encode, progress_bar, result_keys
from lockstep.predict.file_input import FileInput, Line
from lockstep.predict.inputs import check_keep, in_role, queries_of
from lockstep.predict.predictor import open_network
from lockstep.predict.writers import Record, output_format, write_results
from lockstep.storage.manifest import read_manifest
from lockstep.storage.saved_model import saved_facts
from lockstep.tasks.base import Task
from lockstep.terminal import show_scores

log = logging.getLogger(__name__)

LOCATING = ("train", "val", "test", "text", "label", "group", "batch_size", "streaming")


def adopt_specs(network: AnyNetwork, settings: SavedSettings) -> None:
    """Make the network's tasks read from wherever the settings now say."""
    for name, spec in settings.tasks.items():
        if name not in network.tasks:
            raise InputError(f"tasks.{name}: the saved model has no such task.")
        task = network.tasks[name]
        for key, value in spec:
            if key not in LOCATING + FORMAT_KEYS and value != getattr(task.spec, key):
                raise InputError(f"tasks.{name}.{key} was fixed by training, and cannot be changed here.")
        if task.head == "sequence" and len(task.input_fields(spec)) != len(task.input_fields(task.spec)):
            raise InputError(f"tasks.{name}.text: the task was trained on {len(task.spec.text_columns)} column(s).")
        task.spec = spec


def saved_network(settings: SavedSettings, layout: Layout) -> AnyNetwork:
    """The saved network, as the settings ask for it, on this rank's device."""
    network, trainer = open_network(settings.model_dir, settings.trust_code), settings.trainer
    adopt_specs(network, settings)
    if isinstance(network, Network):
        network.to(layout.device, torch.float64 if trainer.precision == "64-true" else None)
        if settings.model.packed:
            network.encoder.pack(settings.model.attention)
    elif trainer.precision != "32-true" or trainer.accelerator not in ("auto", "cpu"):
        key = "accelerator" if trainer.precision == "32-true" else "precision"
        raise InputError(f"trainer.{key}: an ONNX export runs on the CPU, in the precision that it was exported in.")
    return network


@contextmanager
def _running(settings: SavedSettings, layout: Layout) -> Iterator[tuple[Loading, StallTimer]]:
    data, workers = settings.data, layout.workers(settings.data.num_workers)
    place = (layout.rank, layout.world_size)
    if settings.exact and settings.exact < layout.world_size:
        raise InputError(f"exact={settings.exact} has work for that many ranks, and there are {layout.world_size}.")
    loading = Loading(data.batch_size, data.micro_batch_size, *place, workers, data.micro_batch_tokens, settings.exact)
    kernels = reproducible_kernels(layout.cuda) if settings.exact else nullcontext()
    with kernels, StallTimer(settings.timeout_s, *place) as timer:
        yield loading, timer


def evaluate(settings: EvaluateSettings, layout: Layout) -> None:
    ranks = Ranks(layout.rank, layout.world_size)
    network = ranks.on_every_rank(lambda: saved_network(settings, layout))

    def read() -> Any:
        preparer = Preparer(settings.data.root, Cache(settings.data.cache_dir), settings.seed)
        splits = preparer.splits({name: network.tasks[name] for name in settings.tasks}, (settings.split,))
        if not splits[settings.split]:
            raise InputError(f"No task has a {settings.split} set. Give one with tasks.NAME.{settings.split}=FILE.")
        check_output(
            settings.output, tuple(f for feed in splits[settings.split].values() for f in feed.rows.source.files)
        )
        return splits

    splits = ranks.rank_zero_first(read)
    with _running(settings, layout) as (loading, timer):
        scores = Scorer(network, loading, ranks, settings.trainer.precision, timer.beat).scores(splits)
    facts = saved_facts(settings.model_dir) or read_manifest(settings.model_dir)["onnx"]
    metrics = {"step": facts["step"], **scores}
    show_scores(metrics)
    if output := settings.output:
        ranks.on_rank_zero(lambda: write_json(output, metrics))


def predict(settings: PredictSettings, layout: Layout) -> None:
    ranks, several_tasks = Ranks(layout.rank, layout.world_size), settings.name is None
    output_format(settings.output)
    if settings.text is not None:
        settings = settings.in_full_precision()
    network = ranks.on_every_rank(lambda: saved_network(settings, layout))
    tasks = {name: network.tasks[name] for name in ([settings.name] if settings.name else sorted(settings.tasks))}
    tasks = in_role(tasks, settings.role)
    check_keep(settings.keep, ["line", *result_keys(tasks[settings.name])] if settings.name else ["line", "tasks"])
    if settings.text is None:
        lines = ranks.rank_zero_first(lambda: _file_input(tasks, settings))
        results = _file_results(network, lines, settings, layout)
    else:
        typed = settings.text if settings.pair is None else (settings.text, settings.pair)
        queries = queries_of(tasks, [typed], every_task=not several_tasks)
        check_top_k(settings.top_k, map(tasks.__getitem__, queries[0]))
        results = (({}, result) for result in answer(network, encode(tasks, queries), settings.top_k))
    if ranks.rank == 0:
        write_results(results, settings.output, several_tasks)
    else:
        deque(results, maxlen=0)  # does this rank's share of the work
    if settings.output:
        log.info(f"The predictions are in {settings.output}")


def _file_input(tasks: dict[str, Task], settings: PredictSettings) -> FileInput:
    roots = [Path.cwd(), settings.data.root]  # a typed path is first looked for where it was typed
    root = next((root for root in roots if (root / str(settings.input)).exists()), roots[0])
    lines = FileInput(tasks, str(settings.input), root, settings.typed_keys, settings.keep)
    check_output(settings.output, lines.files)
    check_top_k(settings.top_k, lines.tasks.values())
    return lines


def _file_results(
    network: AnyNetwork, lines: FileInput, settings: PredictSettings, layout: Layout
) -> Iterator[tuple[Record, Record]]:
    """On rank 0, every input's cells and results in order. The other ranks work and yield nothing.

    The ranks take whole batches in turn, so a batch holds the same inputs on any number of ranks.
    """
    ranks, precision = Ranks(layout.rank, layout.world_size), settings.trainer.precision
    size = min(task.spec.batch_size or settings.data.batch_size for task in lines.tasks.values())
    # Results that are printed to the terminal show the progress themselves.
    printing = settings.output is None and sys.stdout.isatty()
    wants_bar = settings.trainer.enable_progress_bar and ranks.rank == 0 and not printing
    with _running(settings, layout) as (loading, timer), progress_bar(len(lines), wants_bar) as advance:
        limits = (None if loading.exact else loading.micro_batch_size, loading.micro_batch_tokens)
        batches = _own_batches(iter(lines), size, ranks)
        for cells, inputs in map_in_workers(partial(_encode, lines.tasks), batches, num_workers=loading.num_workers):
            timer.beat(f"predicting, tasks {', '.join(lines.tasks)}")
            mine = list(zip(cells, answer(network, inputs, settings.top_k, *limits, precision), strict=True))
            everyone = [result for part in ranks.gather(mine) for result in part]
            timer.beat("writing predictions", slow=True)  # whatever reads the output may be slow
            yield from everyone
            advance(len(everyone))


def _own_batches(lines: Iterator[Line], size: int, ranks: Ranks) -> Iterator[list[Line]]:
    """This rank's batch of each round. In the last round it may be empty."""
    while taken := list(islice(lines, size * ranks.world_size)):
        yield taken[ranks.rank * size :][:size]


def _encode(tasks: dict[str, Task], lines: list[Line]) -> tuple[list[Record], list[Encoded]]:
    return [{"line": line.number} | line.kept for line in lines], encode(tasks, [line.query for line in lines])
