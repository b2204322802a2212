"""Where this process stands in the job, and what its launcher says about that."""

import os
from dataclasses import dataclass

MAX_AUTO_WORKERS = 4


@dataclass(frozen=True)
class Card:
    """What a GPU can do."""

    capability: tuple[int, int]  # CUDA's compute capability
    memory: int  # in bytes


@dataclass(frozen=True)
class Layout:
    cuda: bool
    devices: int  # per node
    nodes: int = 1
    node: int = 0
    local_rank: int | None = None  # None until a launcher has started the ranks
    gpus: tuple[int, ...] = ()  # the visible GPU of each local rank
    address: str = "127.0.0.1"
    port: int | None = None
    cpus: int = 1  # that this rank has to itself; known once the ranks have met
    mps: bool = False  # Apple's GPU
    card: Card | None = None  # what every rank's GPU can do; known once the ranks have met

    @property
    def accelerator(self) -> str:
        if self.cuda:
            return "cuda"
        return "mps" if self.mps else "cpu"

    @property
    def device(self) -> str:
        return f"cuda:{self.gpus[self.local_rank or 0]}" if self.cuda else self.accelerator

    @property
    def world_size(self) -> int:
        return self.devices * self.nodes

    @property
    def rank(self) -> int:
        return self.node * self.devices + (self.local_rank or 0)

    def workers(self, wanted: int | str) -> int:
        """Loader workers for this rank. "auto" is none on the CPU, where they would take cores from the model."""
        if isinstance(wanted, int):
            return wanted
        return min(MAX_AUTO_WORKERS, self.cpus - 1) if self.cuda else 0

    def environment(self) -> dict[str, str]:
        """torchrun's variables, which torch, Lightning and DeepSpeed all read."""
        values = {
            "RANK": self.rank,
            "WORLD_SIZE": self.world_size,
            "LOCAL_RANK": self.local_rank or 0,
            "LOCAL_WORLD_SIZE": self.devices,
            "GROUP_RANK": self.node,
            "MASTER_ADDR": self.address,
            "MASTER_PORT": self.port or 0,
        }
        return {name: str(value) for name, value in values.items()}


def env_number(*names: str, default: int = 0) -> int:
    """The value of the first of these variables that is set."""
    for name in names:
        if os.environ.get(name):
            return int(os.environ[name])
    return default


def under_torchrun() -> bool:
    """Or under `deepspeed` or `torch.distributed.launch`, which set the same variables."""
    return {"RANK", "LOCAL_RANK", "WORLD_SIZE"} <= os.environ.keys()


def restartable() -> bool:
    """Whether torchrun starts the ranks again when one fails, perhaps on other nodes."""
    return env_number("TORCHELASTIC_MAX_RESTARTS") > 0


def under_srun() -> bool:
    """An interactive shell is a job step too, but the command typed in it is not one of many."""
    step = env_number("SLURM_STEP_ID", "SLURM_STEPID", default=-1)
    return 0 <= step < 2**31 and "SLURM_PTY_PORT" not in os.environ and not under_torchrun()


def launched_rank() -> int:
    if under_torchrun():
        return env_number("RANK")
    return env_number("SLURM_PROCID") if under_srun() else 0


def launched_size() -> int:
    if under_torchrun():
        return env_number("WORLD_SIZE")
    return env_number("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", default=1) if under_srun() else 1


def slurm_job() -> str | None:
    """The job's id, which a requeue keeps; with the index, in an array."""
    if "SLURM_ARRAY_TASK_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ.get("SLURM_JOB_ID")
