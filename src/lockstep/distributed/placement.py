"""Work out the `Layout` from the settings and the launcher's environment, and refuse a contradiction between them."""

import os
import re
import subprocess
from dataclasses import replace

from lockstep.distributed.layout import Layout, env_number, launched_rank, launched_size, under_srun, under_torchrun
from lockstep.errors import InputError
from lockstep.settings import Settings

TORCH_PORT = 29500


def find_layout(settings: Settings, visible_gpus: int) -> Layout:
    trainer = settings.trainer
    if trainer.accelerator in ("gpu", "cuda") and not visible_gpus:
        raise InputError("trainer.accelerator: no GPU is visible here. Leave it at auto to use the CPU.")
    cuda = trainer.accelerator not in ("cpu", "mps") and visible_gpus > 0
    devices, nodes = _count(trainer.devices), _count(trainer.num_nodes)
    if under_torchrun() or under_srun():
        layout = _launched(settings, cuda, devices, nodes)
    else:
        all_devices = visible_gpus if cuda else 1
        layout = _by_hand(cuda, devices or all_devices, nodes or 1)
    if cuda:
        layout = replace(layout, gpus=_gpus(settings, layout.devices, visible_gpus))
    check_precision(settings, cuda)
    if trainer.accelerator == "mps":
        _check_mps(settings, layout.world_size)
        layout = replace(layout, mps=True)
    return layout


def _count(setting: object) -> int | None:
    """How many devices or nodes a setting asks for, or None for "auto"."""
    if isinstance(setting, list):
        return len(setting) or None
    return setting if isinstance(setting, int) else None


def _gpus(settings: Settings, devices: int, visible_gpus: int) -> tuple[int, ...]:
    listed = settings.trainer.devices
    first_ones = tuple(range(devices))
    gpus = tuple(listed) if isinstance(listed, list) and listed else first_ones
    if max(gpus) >= visible_gpus:
        hint = " Ask for GPUs with --gres or --gpus-per-node, not --gpus-per-task." if under_srun() else ""
        raise InputError(f"trainer.devices: {max(gpus) + 1} GPUs are needed and {visible_gpus} are visible.{hint}")
    if settings.strategy.name == "deepspeed" and gpus != first_ones:
        raise InputError("trainer.devices: DeepSpeed uses the first GPUs. Choose them with CUDA_VISIBLE_DEVICES.")
    return gpus


def _check_mps(settings: Settings, ranks: int) -> None:
    import torch

    refused = {
        "trainer.devices above 1": ranks > 1,
        "trainer.precision=64-true": settings.trainer.precision == "64-true",
        "strategy=deepspeed": settings.strategy.name == "deepspeed",
        "exact": settings.exact,
    }
    for setting, is_set in refused.items():
        if is_set:
            raise InputError(f"trainer.accelerator: mps does not work with {setting}.")
    if not torch.backends.mps.is_available():
        raise InputError("trainer.accelerator: mps needs a Mac with Apple's GPU. Leave it at auto to use the CPU.")


def _launched(settings: Settings, cuda: bool, devices: int | None, nodes: int | None) -> Layout:
    """The place that torchrun or srun gave this process, which must agree with the `devices` and `nodes` asked for."""
    size, rank = launched_size(), launched_rank()
    if under_torchrun():
        launcher, flag, local_rank = "the launcher", "--nproc_per_node", env_number("LOCAL_RANK")
        per_node = env_number("LOCAL_WORLD_SIZE", "LOCAL_SIZE", default=devices or size)
    else:
        launcher, flag, local_rank = "srun", "--ntasks-per-node", env_number("SLURM_LOCALID")
        per_node = size // env_number("SLURM_STEP_NUM_NODES", "SLURM_NNODES", default=1)
        if not re.fullmatch(rf"{per_node}(\(x\d+\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", str(per_node))):
            raise InputError("srun spread the tasks unevenly over the nodes. Use --ntasks-per-node.")
        if settings.strategy.name == "ddp_spawn":
            raise InputError("strategy=ddp_spawn starts its own ranks, and srun already has. Use strategy=ddp.")
    if devices not in (None, per_node):
        raise InputError(
            f"trainer.devices is {devices}, but {launcher} started {per_node} per node. "
            f"Leave trainer.devices out, or use {flag}={devices}."
        )
    if nodes not in (None, size // per_node):
        raise InputError(
            f"trainer.num_nodes is {nodes}, but {launcher} started the job on {size // per_node}. "
            "Leave trainer.num_nodes out, or change the job's node count."
        )
    if rank % per_node != local_rank:
        raise InputError("Ranks must be numbered node by node. With srun, use --distribution=block.")
    address = os.environ.get("MASTER_ADDR") or (_first_host() if size > per_node else "127.0.0.1")
    port = env_number("MASTER_PORT", default=TORCH_PORT if under_torchrun() else 0) or None  # None: any free one
    return Layout(cuda, per_node, size // per_node, rank // per_node, local_rank, address=address, port=port)


def _first_host() -> str:
    hosts = os.environ.get("SLURM_STEP_NODELIST") or os.environ["SLURM_JOB_NODELIST"]
    return subprocess.check_output(["scontrol", "show", "hostnames", hosts], text=True).split()[0]


def _by_hand(cuda: bool, devices: int, nodes: int) -> Layout:
    """With no launcher, the command was started once on each node, and starts that node's ranks itself."""
    if nodes == 1:
        if env_number("SLURM_JOB_NUM_NODES") > 1:
            raise InputError("This job has several nodes, and the command would use one. Start it with srun.")
        return Layout(cuda, devices)
    if not {"NODE_RANK", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        raise InputError(
            f"trainer.num_nodes is {nodes}: start the command with srun or torchrun, "
            "or on each node with NODE_RANK, MASTER_ADDR and MASTER_PORT set."
        )
    address, port = os.environ["MASTER_ADDR"], env_number("MASTER_PORT")
    return Layout(cuda, devices, nodes, env_number("NODE_RANK"), address=address, port=port)


def check_precision(settings: Settings, cuda: bool) -> None:
    precision = settings.trainer.precision
    if precision == "16-mixed" and not cuda:
        raise InputError("trainer.precision: 16-mixed needs a GPU. On the CPU, use bf16-mixed.")
    if settings.trainer.tf32 and not cuda:
        raise InputError("trainer.tf32 needs a CUDA GPU.")
    if precision == "64-true" and settings.strategy.name == "deepspeed":
        raise InputError("trainer.precision: DeepSpeed has no float64.")
    if settings.model.attention == "flash" and not (cuda and precision.endswith(("16-mixed", "auto"))):
        raise InputError("model.attention: flash needs a GPU and trainer.precision=bf16-mixed or 16-mixed.")
