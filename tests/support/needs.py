"""What a test may need beyond the `dev` extra. Each need is a marker, such as `@pytest.mark.deepspeed`."""

import os
import shutil
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest

PUBLIC_DATA = Path(__file__).parents[3] / "shared" / "data"

EXTRAS = {
    "deepspeed": ["deepspeed"],
    "wandb": ["wandb"],
    "mlflow": ["mlflow", "alembic", "sqlalchemy"],
    "submitit": ["submitit"],
    "optuna": ["optuna"],
    "kernels": ["triton"],
    "lora": ["peft"],
    "onnx": ["onnx", "onnxruntime", "onnxscript"],
    "serve": ["prometheus_client", "starlette", "uvicorn"],
    "notebooks": ["ipykernel", "nbclient", "nbformat"],
}
PROGRAMS = {
    "browser": ["chromium"],
    "slurm": ["slurmctld", "slurmd", "munged", "ip"],
    "namespaces": ["ip", "nsenter", "unshare"],
    "shellcheck": ["shellcheck"],
    "simulated_gpu": ["g++"],
}
ONLY_WHEN_ASKED = {"download": "downloads a model or a package", "root": "mounts or starts services as root"}
MARKERS = {
    **{name: f"needs the {name} extra" for name in EXTRAS},
    **{name: f"needs {', '.join(programs)}" for name, programs in PROGRAMS.items()},
    **ONLY_WHEN_ASKED,
    "public_data": "needs the public data sets in ../shared/data",
}


def with_addon(name, *values):
    """A parameter of a test that is left out without this add-on."""
    return pytest.param(*values, marks=pytest.mark.addon(name))


@cache
def missing(need):
    """Why this machine cannot meet `need`, or None if it can."""
    if not all(find_spec(module) for module in EXTRAS.get(need, [])):
        return f"{MARKERS[need]}: run `make extras`"
    if not all(shutil.which(program) for program in PROGRAMS.get(need, [])):
        return MARKERS[need]
    if need == "public_data" and not PUBLIC_DATA.is_dir():
        return MARKERS[need]
    if need == "root" and os.geteuid() != 0:
        return "needs root"
    if need == "simulated_gpu":
        import torch

        if torch.version.cuda is not None:
            return "needs torch's CPU build"
    return None
