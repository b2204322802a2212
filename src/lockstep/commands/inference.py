"""One rank's part of `evaluate` and `predict`."""

import json
import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any, TextIO

import torch

from lockstep.commands.evaluate import EvaluateSettings
from lockstep.commands.predict import READING, PredictSettings
from lockstep.commands.saved import SavedSettings, check_output
from lockstep.data.cache import Cache
from lockstep.data.feeds import StreamFeed
from lockstep.data.loading import Loading
from lockstep.data.prepare import Preparer, source_for
from lockstep.data.selection import Selection
from lockstep.distributed.exact import reproducible_kernels
from lockstep.distributed.layout import Layout
from lockstep.distributed.ranks import Ranks
from lockstep.distributed.stall_timer import StallTimer
from lockstep.errors import InputError
from lockstep.files import replacing, write_json
from lockstep.model.inference import infer
from lockstep.model.network import Network
from lockstep.model.saving import load_network, saved_facts
from lockstep.report.findings import examine
from lockstep.report.terminal import show_scores
from lockstep.serving.predictor import predict_inputs

log = logging.getLogger(__name__)

LOCATING = ("train", "val", "test", "text", "label", "batch_size", "streaming")


def _network(settings: SavedSettings, layout: Layout) -> Network:
    """The saved network, with its tasks reading from wherever the settings now say."""
    network = load_network(settings.model_dir, settings.trust_code)
    for name, spec in settings.tasks.items():
        if name not in network.tasks:
            raise InputError(f"tasks.{name}: the saved model has no such task.")
        task = network.tasks[name]
        for key, value in spec:
            if key not in LOCATING + READING and value != getattr(task.spec, key):
                raise InputError(f"tasks.{name}.{key} was fixed by training, and cannot be changed here.")
        if len(spec.text_columns) != len(task.spec.text_columns) and task.head == "sequence":
            raise InputError(f"tasks.{name}.text: the task was trained on {len(task.spec.text_columns)} column(s).")
        task.spec = spec
    network.to(layout.device, torch.float64 if settings.trainer.precision == "64-true" else None)
    if settings.model.packed:
        network.encoder.pack(settings.model.attention)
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
    network = ranks.on_every_rank(lambda: _network(settings, layout))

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
        scores, _ = examine(network, splits, loading, settings.trainer.precision, ranks, timer.beat)
    metrics = {"step": (saved_facts(settings.model_dir) or {})["step"], **scores}
    show_scores(metrics)
    if output := settings.output:
        ranks.on_rank_zero(lambda: write_json(output, metrics))


def predict(settings: PredictSettings, layout: Layout) -> None:
    ranks = Ranks(layout.rank, layout.world_size)
    if settings.text is not None:
        settings = settings.in_full_precision()
    network = ranks.on_every_rank(lambda: _network(settings, layout))
    name = str(settings.name)
    if settings.text is None:
        results = _file_results(
            network, ranks.rank_zero_first(lambda: _input_feed(network, settings)), settings, layout
        )
    else:
        typed = settings.text if settings.pair is None else (settings.text, settings.pair)
        results = iter(ranks.on_rank_zero(lambda: predict_inputs(network, name, [typed])))
    with ExitStack() as stack:
        stream: TextIO = sys.stdout
        if settings.output and ranks.rank == 0:
            stream = stack.enter_context(stack.enter_context(replacing(settings.output)).open("w", encoding="utf-8"))
        for result in results:
            if ranks.rank == 0:
                stream.write(json.dumps(result, default=lambda array: array.tolist()) + "\n")
    if settings.output:
        log.info(f"The predictions are in {settings.output}")


def _input_feed(network: Network, settings: PredictSettings) -> StreamFeed:
    """The input is read as a stream, so it may be of any size and leaves nothing in the cache."""
    task = network.tasks[str(settings.name)]
    # The training file's format says nothing about this one, unless they are files of one type.
    alike = isinstance(task.spec.train, str) and Path(task.spec.train).suffix == Path(str(settings.input)).suffix
    spec = task.spec.model_copy(update={key: None for key in READING if not alike and key not in settings.reader_keys})
    if spec.encoding and "encoding" not in settings.reader_keys:
        log.warning(
            f"reading the input as {spec.encoding}, as in training. To change that, set tasks.{task.name}.encoding."
        )
    roots = [Path.cwd(), settings.data.root]  # a typed path is first looked for where it was typed
    root = next((root for root in roots if (root / str(settings.input)).exists()), roots[0])
    rows = Selection(source_for(spec, settings.input, root), tuple(task.input_fields(spec)), unlabelled=True)
    check_output(settings.output, rows.source.files)
    return StreamFeed(task, rows, rows.survey(type(task)))


def _file_results(
    network: Network, feed: StreamFeed, settings: PredictSettings, layout: Layout
) -> Iterator[dict[str, Any]]:
    """On rank 0, every row's result in order. The other ranks work and yield nothing."""
    ranks, mine = Ranks(layout.rank, layout.world_size), {}
    with _running(settings, layout) as (loading, timer):
        batches = loading.in_order({feed.task.name: feed})
        for batch, logits in infer(network, batches, settings.trainer.precision, loading.micro_batch_tokens):
            timer.beat(f"predicting, task {batch.task!r}")
            decoded = zip(batch.ids, feed.task.decode(logits, batch.data), batch.data.examples, strict=False)
            mine |= {row: result | {"line": example.line} for row, result, example in decoded}
            if batch.last:
                everyone, mine = {row: result for part in ranks.gather(mine) for row, result in part.items()}, {}
                timer.beat("writing predictions", slow=True)  # whatever reads the output may be slow
                yield from (everyone[row] for row in sorted(everyone))
