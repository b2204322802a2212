"""Open a saved model on one rank, as a command's settings ask for it."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from lockstep import registry
from lockstep.addons.saved_runs.opening import open_network
from lockstep.addons.saved_runs.saved import S, SavedSettings
from lockstep.data.loading import Loading
from lockstep.data.prepare import FORMAT_KEYS
from lockstep.distributed import gpus
from lockstep.distributed.layout import Layout
from lockstep.distributed.ranks import Ranks
from lockstep.distributed.stall_timer import StallTimer
from lockstep.errors import InputError
from lockstep.model.inference import AnyNetwork
from lockstep.model.network import Network
from lockstep.model.pretrained import Pretrained

LOCATING = ("train", "val", "test", "queries", "corpus", "text", "label", "group", "batch_size", "streaming")
READING = (*FORMAT_KEYS, "offsets", "accept_doubts")


def adopt_specs(network: AnyNetwork, settings: SavedSettings) -> None:
    """Make the network's tasks read from wherever the settings now say."""
    for name, spec in settings.tasks.items():
        if name not in network.tasks:
            raise InputError(f"tasks.{name}: the saved model has no such task.")
        task = network.tasks[name]
        for key, value in spec:
            if key not in (*LOCATING, *READING, "slices", "out_of_scope") and value != getattr(task.spec, key):
                raise InputError(f"tasks.{name}.{key} was fixed by training, and cannot be changed here.")
        if task.head == "sequence" and not task.reader(spec).reads_like(task.reader(task.spec)):
            columns = task.spec.text_columns
            order = f" Give them in the order of {columns}." if len(columns) > 2 else ""
            raise InputError(f"tasks.{name}.text: the task was trained on {len(columns)} column(s).{order}")
        task.spec = spec


def suited_to_the_gpu(asked: S, layout: Layout) -> S:
    """`asked` with a value for each key that `speed=gpu` leaves to the GPU."""
    settings = gpus.suited(asked, layout, lambda: Pretrained(str(asked.model_dir), weights=False).config)
    gpus.show_choice(asked, settings, layout)
    return settings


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


def network_on_all_ranks(settings: SavedSettings, layout: Layout) -> AnyNetwork:
    """`saved_network`, with the kernels that the ranks agree on."""
    ranks = Ranks(layout.rank, layout.world_size)
    network = ranks.on_every_rank(lambda: saved_network(settings, layout))
    if isinstance(network, Network) and "kernels" in registry.addons():
        from lockstep.addons.kernels.choosing import choose_kernels

        budget = settings.data.max_tokens
        choose_kernels(network.encoder, settings.model, settings.trainer.precision, ranks, max_tokens=budget)
    return network


@contextmanager
def running(settings: SavedSettings, layout: Layout) -> Iterator[tuple[Loading, StallTimer]]:
    """Yields how this rank loads its batches, and a timer that ends it if it stalls."""
    from lockstep.distributed.exact import reproducible_kernels  # it loads Lightning, which a typed text never needs

    data, workers = settings.data, layout.workers(settings.data.num_workers)
    place = (layout.rank, layout.world_size)
    if settings.exact and settings.exact < layout.world_size:
        raise InputError(f"exact={settings.exact} has work for that many ranks, and there are {layout.world_size}.")
    loading = Loading(data.batch_size, data.micro_batch_size, *place, workers, data.max_tokens, settings.exact)
    kernels = reproducible_kernels(layout.cuda) if settings.exact else nullcontext()
    with kernels, StallTimer(settings.timeout_s, *place) as timer:
        yield loading, timer
