"""What int8 costs each task, measured on its validation data."""

import logging
from pathlib import Path

from lockstep.addons.export.onnx.network import OnnxNetwork
from lockstep.data.cache import Cache
from lockstep.data.feeds import TaskFeed
from lockstep.data.loading import Feeds, Loading
from lockstep.data.prepare import Preparer
from lockstep.errors import InputError
from lockstep.model.inference import AnyNetwork
from lockstep.model.network import Network
from lockstep.scoring import Scorer, Scores
from lockstep.settings import Settings
from lockstep.terminal import figure, show_table

log = logging.getLogger(__name__)


def show_cost(network: Network, names: list[str], graph: Path, settings: Settings) -> None:
    """Score `network` and its int8 `graph` on the validation sets of the tasks `names`, and print both scores."""
    network.encoder.pack()
    quantized = OnnxNetwork(graph, {name: network.tasks[name] for name in names}, quantized=True)
    preparer = Preparer(settings.data.root, Cache(settings.data.cache_dir))
    feeds: dict[str, TaskFeed] = {}
    for name, task in quantized.tasks.items():
        try:
            found = preparer.splits({name: task}, ("val",))["val"]
        except InputError as error:
            log.warning(f"what int8 costs {name} is not measured. {error}")
            continue
        if not found:
            log.warning(f"what int8 costs {name} is not measured. Give validation data with tasks.{name}.val=FILE.")
        feeds |= found
    if not feeds:
        return
    log.info(f"Scoring {sum(map(len, feeds.values())):,} validation rows in float32 and in int8")
    before, after = (_scores(each, feeds, settings.data.batch_size) for each in (network, quantized))
    rows = []
    for name, scores in before.items():
        del scores["examples"]
        for key, old in scores.items():
            new = after[name][key]
            rows.append([name, key, figure(old), figure(new), "" if None in (old, new) else f"{new - old:+.4f}"])
    show_table("What int8 costs on validation", ["task", "score", "float32", "int8", "change"], rows, text_columns=2)


def _scores(network: AnyNetwork, feeds: Feeds, batch_size: int) -> Scores:
    """As in training: without the tuned thresholds."""
    scorer = Scorer(network, Loading(batch_size))
    boards = scorer.boards(feeds)
    for micro_batch, output in scorer.read(feeds):
        boards[micro_batch.task].update(micro_batch, output.logits)
    return {name: board.compute() for name, board in boards.items()}
