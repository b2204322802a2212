"""The fused path as a GPU takes it, in bfloat16 and in CUDA graphs, on the simulated device."""

import json
import re
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file

from tests.support import search
from tests.support.commands import gap
from tests.support.simulated_cuda.launching import build_guard, finish, start

pytestmark = [pytest.mark.kernels, pytest.mark.simulated_gpu]

RUN = ("mixing=round_robin", "checkpoint.select=last", "optim.eps=1e-4", "optim.head_lr_factor=3", "data.num_workers=0")
RUN += ("trainer.limit_val_batches=1", "trainer.log_every_n_steps=100")
GPU = ("trainer.accelerator=gpu", "trainer.devices=1")
GUARDS = ("callbacks.waits._target_=tests.support.simulated_cuda.device.NoWaits",)
GUARDS += ("callbacks.guard._target_=tests.addons.kernels.faults.NoTorchLayers",)
SMALL_GRAPHS = "callbacks.small._target_=tests.addons.kernels.faults.SmallGraphs"


@pytest.fixture(scope="module")
def options(lockstep):
    pair = (lockstep.tasks("pair", "cloze"), *RUN, "trainer.max_steps=4", "trainer.val_check_interval=2")
    lists = (search.write(lockstep.home), *RUN, "trainer.max_steps=3", "data.batch_size=2")
    lists += ("trainer.limit_val_batches=0", "data.micro_batch_tokens=40")
    large = (lockstep.tasks("pair"), *RUN, "trainer.max_steps=2", "data.batch_size=13", "trainer.limit_val_batches=0")
    return SimpleNamespace(pair=pair, lists=lists, large=large)


@pytest.fixture(scope="module")
def runs(lockstep, options, tmp_path_factory):
    folder = tmp_path_factory.mktemp("graphs")
    trainings = {
        "fast": [*options.pair, "speed=gpu", "data.batch_size=10"],
        "lists": [*options.lists, "model.kernels=fused"],
        "large": [*options.large, "model.kernels=fused", "exact=1", SMALL_GRAPHS],
    }
    commands = {
        name: ["train", *lockstep.defaults, *words, *GPU, *GUARDS, f"run_dir={folder / name}"]
        for name, words in trainings.items()
    }
    asked = [f"run_dir={folder / 'fast'}", "speed=gpu", "data.num_workers=0", f"output={folder / 'scores.json'}"]
    commands["evaluate"] = ["evaluate", *asked, *GPU]
    results = finish(start(build_guard(folder), list(commands.values()), **lockstep.environment))
    for result in results:
        assert "with fused kernels in CUDA graphs" in result["output"], result["output"][:3000]
        assert result["code"] == 0, result["output"][-3000:]
    found = {name: SimpleNamespace(**result, dir=folder / name) for name, result in zip(commands, results, strict=True)}
    return SimpleNamespace(**found, folder=folder)


def losses(path):
    return {name: each["loss"] for name, each in json.loads(path.read_text())["val"].items()}


@pytest.mark.addon("evaluate", "search")
def test_speed_gpu_trains_and_evaluates_in_bfloat16_with_no_wait_in_a_step(lockstep, options, runs):
    on_cpu = lockstep.train(*options.pair, "data.batch_size=10")
    assert losses(runs.fast.dir / "metrics.json") == pytest.approx(losses(on_cpu.dir / "metrics.json"), abs=5e-3)
    assert losses(runs.folder / "scores.json") == pytest.approx(losses(on_cpu.dir / "metrics.json"), abs=2e-2)
    assert runs.fast.operators["triton update"] and runs.evaluate.operators["graph replays"]
    assert not re.search("Warning|depend on the layout", runs.fast.output)


@pytest.mark.addon("evaluate", "search")
def test_passes_that_overwrite_each_others_activations_give_the_cpus_weights(lockstep, options, runs):
    assert runs.lists.operators["graph replays"] > 4 * runs.lists.operators["graph captures"]
    weights = load_file(runs.lists.dir / "model" / "model.safetensors")
    assert gap(weights, lockstep.train(*options.lists).weights) < 2e-5


@pytest.mark.addon("evaluate", "search")
def test_exact_with_one_pack_that_is_too_large_for_a_graph_and_one_that_is_not(lockstep, options, runs):
    assert json.loads((runs.large.dir / "audit.json").read_text())["ranks"][0]["tokens"] > 2 * 128
    weights = load_file(runs.large.dir / "model" / "model.safetensors")
    assert gap(weights, lockstep.train(*options.large).weights) < 2e-5
