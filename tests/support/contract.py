"""The promise as one test: a case trains on each layout, and must end as it does on another.

`tests/test_contract.py` runs the project's cases, and `check_promise` runs one of your own. A layout's ranks start once
and train one case after another.
"""

import gc
import json
import os
import pickle
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from safetensors.torch import load_file

from lockstep import training
from lockstep.distributed import signals
from lockstep.distributed.launch import launch
from lockstep.distributed.processes import exit_code, leave
from lockstep.settings import merged
from lockstep.storage.checkpoints import LAST, load_checkpoint
from lockstep.storage.saved_model import saved_facts
from tests.support import encoders, needs
from tests.support.commands import gap
from tests.support.plugins import PROBE
from tests.support.reference import plain_loop
from tests.support.results import approximately

BITS = 0
FLOAT64 = 1e-9
FLOAT32 = 1e-4  # its rounding, through some 30 steps of Adam
PLAIN_LOOP = "plain loop"
RULES = "A loss must be a sum over examples, and no example's part may depend on the others in its batch."


@dataclass(frozen=True)
class Layout:
    settings: dict  # they win over the case's
    like: str | None = None  # the layout whose result it must give
    within: float = BITS
    resumes: str | None = None  # the layout whose killed run it continues

    @property
    def is_deepspeed(self):
        return "strategy" in self.settings


def on(ranks, base, **sections):
    return merged(merged(base, sections), {"trainer": {"devices": ranks}})


def zero(stage, ranks, like, resumes=None):
    settings = {"strategy": {"name": "deepspeed", "stage": stage}, "data": {"micro_batch_tokens": 48}}
    return Layout(on(ranks, settings), like, FLOAT32, resumes)


DOUBLE = {"trainer": {"precision": "64-true"}, "model": {"dropout": None}}  # with dropout in attention and heads too
EXACT = {"exact": 3, "data": {"micro_batch_tokens": 32}}
BF16 = EXACT | {"trainer": {"precision": "bf16-mixed"}}
CHECKPOINTING = {"gradient_checkpointing": True}

FOR_EVERY_CASE = {
    "no dropout": Layout(on(1, DOUBLE, model={"dropout": 0}), PLAIN_LOOP, FLOAT64),
    "float64": Layout(DOUBLE),
    "3 ranks": Layout(on(3, DOUBLE, data={"micro_batch_size": 2}, model=CHECKPOINTING), "float64", FLOAT64),
    "resumed on 1 rank, padded": Layout(
        on(1, DOUBLE, data={"micro_batch_tokens": 16}, model={"packed": False}), "float64", FLOAT64, resumes="3 ranks"
    ),
    "exact": Layout(EXACT),
    "exact, 2 ranks": Layout(on(2, EXACT, model=CHECKPOINTING), "exact"),
    "exact, resumed on 1 rank": Layout(EXACT, "exact", resumes="exact, 2 ranks"),
    "ZeRO 2": zero(2, ranks=2, like="exact"),
    "ZeRO 3, resumed from ZeRO 2": zero(3, ranks=2, like="exact", resumes="ZeRO 2"),
}
EXACT_AND_ZERO = tuple(name for name in FOR_EVERY_CASE if name.startswith(("exact", "ZeRO")))
IN_FLOAT64 = tuple(name for name in FOR_EVERY_CASE if name not in EXACT_AND_ZERO)
WITH_BF16 = FOR_EVERY_CASE | {
    "exact, bf16": Layout(BF16),
    "exact, bf16, resumed on 3 ranks": Layout(on(3, BF16), "exact, bf16", resumes="exact, bf16"),
}
# These test Lockstep more than they test a case.
LAYOUTS = WITH_BF16 | {
    "defaults": Layout({}, "exact", FLOAT32),
    "defaults, 2 ranks": Layout(on(2, {}), "defaults", FLOAT32),
    "2 ranks, workers": Layout(on(2, DOUBLE, data={"micro_batch_tokens": 16, "num_workers": 2}), "float64", FLOAT64),
    "exact, float64": Layout(DOUBLE | EXACT, "float64", FLOAT64),
    "exact, 3 ranks": Layout(on(3, EXACT, data={"micro_batch_size": 3}), "exact"),
    "ZeRO 3": zero(3, ranks=2, like="exact"),
    "ZeRO 1, resumed from one process": zero(1, ranks=3, like="defaults", resumes="defaults"),
    "ZeRO 0, resumed from ZeRO 3": zero(0, ranks=2, like="defaults", resumes="ZeRO 3"),
}


@dataclass(frozen=True)
class Case:
    """A training that must keep the promise.

    Args:
        overrides: A function of the `lockstep` fixture and an empty folder. It writes the case's files, and returns its
            command line.
        steps: Tasks take turns. In batches of 7, three turns reach the last 3 of 17 rows, and four begin a new pass.
        step_loss: A step's loss in plain PyTorch, such as `reference.one_task`. The run must match a plain loop.
        layouts: Names in `LAYOUTS`.
    """

    overrides: Callable
    steps: int = 8
    step_loss: Callable | None = None
    layouts: tuple[str, ...] = tuple(FOR_EVERY_CASE)
    marks: list = field(default_factory=list, compare=False)

    @property
    def name(self):
        return self.overrides.__name__

    def runs_on(self, name):
        return name in self.layouts and (self.step_loss is not None or LAYOUTS[name].like != PLAIN_LOOP)

    @property
    def comparisons(self):
        return [name for name, layout in LAYOUTS.items() if layout.like and self.runs_on(name)]


def case(**options):
    """Makes a function the `overrides` of a `Case`."""
    return lambda overrides: Case(overrides, **options)


def killed_copy(folder):
    return folder.with_name(f"{folder.name}.killed")


class CopyAsIfKilled(Callback):
    """Copies the run's folder in the middle of the second step after a checkpoint. That is what a kill would leave."""

    def on_before_backward(self, trainer, module, loss):
        folder = Path(os.environ["CONTRACT_RUN"])
        due = trainer.global_step == module.settings.checkpoint.every_n_steps + 1
        if due and trainer.is_global_zero and not killed_copy(folder).exists():
            shutil.copytree(folder, killed_copy(folder))


def train_each(_, layout):
    for settings in pickle.loads(Path(os.environ["CONTRACT_RUNS"]).read_bytes()):
        os.environ["CONTRACT_RUN"] = str(settings.run_dir)
        training.train(settings, layout)
        gc.freeze()  # DeepSpeed asks for full collections


def launch_once(settings):
    signals.listen()
    leave(exit_code(lambda: launch(f"{__name__}:train_each", settings)))


class Contract:
    """Launches a layout when it is first needed, with all the cases."""

    def __init__(self, lockstep, folder, cases):
        self.lockstep, self.folder, self.cases = lockstep, folder, cases
        self.composed, self.launches = {}, {}
        self.encoder = encoders.build("bert", folder / "encoder", num_hidden_layers=1)  # a case may choose another

    def settings(self, case, layout):
        if case not in self.composed:
            files = self.folder / "files" / case.name
            files.mkdir(parents=True)
            half = (case.steps + 1) // 2
            self.composed[case] = self.lockstep.settings(
                f"model.encoder={self.encoder}",
                *("model.dropout=hidden", "mixing=round_robin", "optim.head_lr_factor=3"),
                *(f"trainer.max_steps={case.steps}", f"trainer.val_check_interval={half}"),
                *(f"checkpoint.every_n_steps={half + 1}", "trainer.limit_val_batches=1"),
                *(PROBE, f"callbacks.copy._target_={__name__}.CopyAsIfKilled"),
                *case.overrides(self.lockstep, files),
            )
        run_dir = self.folder / layout.replace(",", "").replace(" ", "-") / case.name
        return self.composed[case].changed(**LAYOUTS[layout].settings, run_dir=run_dir)

    def run(self, case, layout):
        """The folder of the finished run."""
        if (case, layout) not in self.launches:
            self._launch([each for each in self.cases if each.runs_on(layout)], layout)
        folder, output = self.settings(case, layout).run_dir, self.launches[case, layout].output
        assert finished(folder), f"{case.name} failed on the layout {layout!r}:\n{output}"
        about_data = tuple(f"Warning: {name}" for settings in self.composed.values() for name in settings.tasks)
        assert [line for line in output.splitlines() if "Warning" in line and not line.startswith(about_data)] == []
        return folder

    def _launch(self, cases, layout):
        """If a case ends the launch, those after it get another."""
        runs = {case: self.settings(case, layout) for case in cases}
        for case, settings in runs.items():
            if earlier := LAYOUTS[layout].resumes:
                if (case, earlier) not in self.launches:
                    self._launch(cases, earlier)
                if (copy := killed_copy(self.settings(case, earlier).run_dir)).exists():
                    shutil.copytree(copy, settings.run_dir)
        while runs:
            (file := self.folder / "runs.pickle").write_bytes(pickle.dumps(list(runs.values())))
            first = next(iter(runs.values()))
            launched = self.lockstep.call(launch_once, first, CONTRACT_RUNS=file, TOKENIZERS_PARALLELISM="true")
            launched.finish(ok=None)
            for case in list(runs):
                self.launches[case, layout] = launched
                if not finished(runs.pop(case).run_dir):
                    break
            else:
                assert launched.code == 0, launched.output

    def check(self, case, name):
        layout, folder = LAYOUTS[name], self.run(case, name)
        if layout.like == PLAIN_LOOP:
            settings = self.settings(case, name)
            job = training.build(settings)
            first = {name: weight.detach().clone() for name, weight in job.network.named_parameters()}
            expected = plain_loop(job, settings, step_loss=partial(case.step_loss, job))
            assert gap(first, expected) > 1e-3
            found = last_weights(folder / LAST)  # it has a shared weight under each of its names
            assert gap({name: found[name] for name in first}, expected) < layout.within
            return
        if layout.resumes:
            step = self.settings(case, name).checkpoint.every_n_steps
            assert any(f"Resuming after step {step}." in log.read_text() for log in folder.rglob("train.log"))
        assert_same_result(folder, self.run(case, layout.like), layout.within)


def finished(folder):
    return (folder / "metrics.json").exists()


def last_weights(checkpoint):
    return {name.removeprefix("network."): value for name, value in load_checkpoint(checkpoint)["state_dict"].items()}


def work_done(file):
    audit = json.loads(file.read_text())
    examples = {name: sum(rank["examples"].get(name, 0) for rank in audit["ranks"]) for name in audit["steps"]}
    return audit["steps"], examples, sum(rank["tokens"] for rank in audit["ranks"])


def results_in(folder):
    """The files that may not differ in a bit. The others hold times, paths or the layout."""
    files = [file for pattern in ("*.json", "*.parquet", "*.csv") for file in folder.rglob(pattern)]
    of_the_layout = ("audit.json", "provenance.json", "metrics.csv")
    return {file.relative_to(folder): file.read_bytes() for file in files if file.name not in of_the_layout}


def assert_same_result(folder, other, within):
    def pairs(name):
        files = list(other.rglob(name))
        assert files, f"{other} has no {name}"
        return [(folder / file.relative_to(other), file) for file in files]

    for name, read in (("last.ckpt", last_weights), ("model.safetensors", load_file)):
        for ours, theirs in pairs(name):
            assert (found := gap(read(ours), read(theirs))) <= within, f"{ours} differs by {found:.1e}. {RULES}"
    for ours, theirs in pairs("audit.json"):
        assert work_done(ours) == work_done(theirs)
    scores, expected = (json.loads((each / "metrics.json").read_text()) for each in (folder, other))
    assert expected["val"] and scores["val"] == approximately(expected["val"], within)
    if within <= FLOAT64:
        assert scores == approximately(expected, 1e-6)  # some come from float32
    if within == BITS:
        for ours, theirs in pairs("*.safetensors"):  # not by their bytes, since their headers have no fixed order
            torch.testing.assert_close(load_file(ours), load_file(theirs), rtol=0, atol=0, equal_nan=True)
        for ours, theirs in pairs("model.safetensors"):  # the step that was chosen, and the scores that chose it
            assert saved_facts(ours.parent) == saved_facts(theirs.parent)
        ours, theirs = results_in(folder), results_in(other)
        differing = [str(file) for file in ours.keys() | theirs.keys() if ours.get(file) != theirs.get(file)]
        assert not differing, f"{folder} differs in {differing}"


def parameters(cases):
    """For `pytest.mark.parametrize(("case", "layout"), ...)`."""
    marks = {name: [pytest.mark.deepspeed] if layout.is_deepspeed else [] for name, layout in LAYOUTS.items()}
    return [
        pytest.param(case, name, id=f"{case.name}-{name}", marks=case.marks + marks[name])
        for case in cases
        for name in case.comparisons
    ]


def check_promise(lockstep, *overrides, **options):
    """Train with this command line on each layout, and DeepSpeed's if it is installed. `options` are a `Case`'s."""

    def yours(*_):
        return overrides

    own = Case(yours, **options)
    contract = Contract(lockstep, lockstep.new_folder(), [own])
    for name in own.comparisons:
        if not (LAYOUTS[name].is_deepspeed and needs.missing("deepspeed")):
            contract.check(own, name)
