"""Find out whether mixing helps or hurts each task. It takes the settings that `train` takes.

  lockstep compare task=mixed 'seeds=[0,1,2]' run_dir=outputs/compare [then_alone=true]

For each seed it trains the mix, and each task alone for as many steps as that task got in the mix.
`then_alone` adds a third side: the mix's model, trained on for that many steps on the one task.
Repeating the command reuses finished runs and continues the rest.
"""

import logging
import math
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from lockstep.addons.saved_runs.folders import owner_of
from lockstep.config.arguments import Arguments
from lockstep.config.checking import settings_from
from lockstep.distributed.launch import launch_apart
from lockstep.errors import Exit, InputError
from lockstep.files import read_json
from lockstep.settings import Settings
from lockstep.storage.manifest import read_manifest
from lockstep.tasks.kinds import BuildsOnJoinedTask, kind_of

log = logging.getLogger(__name__)

TRAINS = True
OWN_KEYS = {"seeds", "then_alone"}


class CompareSettings(Settings):
    seeds: Annotated[  # a list, or how many
        list[int], Field(min_length=1), BeforeValidator(lambda seeds: range(seeds) if isinstance(seeds, int) else seeds)
    ] = Field(default=[0, 1, 2])
    then_alone: bool = False


def run(arguments: Arguments) -> int:
    asked = settings_from(arguments, CompareSettings)
    if getattr(asked, "folds", None):  # a key of the add-on folds
        raise InputError("folds: `compare` repeats its runs over `seeds`, and not over folds. Leave it out.")
    base = Settings.model_validate(asked.model_dump(exclude=OWN_KEYS))
    names = [
        name for name, spec in base.tasks.items() if spec.val is not None and base.tasks[spec.joins or name].prob != 0
    ]
    for name in [
        name
        for name in names
        if base.tasks[name].joins and issubclass(kind_of(name, base.tasks[name]), BuildsOnJoinedTask)
    ]:
        log.info(f"{name} is not compared, as it cannot answer without {base.tasks[name].joins}.")
        names.remove(name)
    if len(base.tasks) < 2 or not names:
        raise InputError("compare needs a mix of two or more tasks, at least one of them with a `val` set.")
    folder = base.run_dir or Path("outputs", f"compare-{base.digest()}").absolute()
    _check_folder(folder)
    results = []
    for seed in dict.fromkeys(asked.seeds):
        mix = _train(base.changed(seed=seed, run_dir=folder / f"mixed-seed{seed}"))
        for name in names:
            results.append(_result(name, "mixed", seed, mix))
            alone = _alone(base.changed(seed=seed), name, mix)
            results.append(
                _result(name, "alone", seed, _train(alone.changed(run_dir=folder / f"{name}-alone-seed{seed}")))
            )
            if asked.then_alone:
                after = alone.changed(run_dir=folder / f"{name}-after-seed{seed}", init_from=mix)
                results.append(_result(name, "mixed, then alone", seed, _train(after), earlier=mix))
    from lockstep.addons.compare.comparison import show_comparison

    show_comparison(results, folder)
    return 0


def _check_folder(folder: Path) -> None:
    """Only an earlier comparison's files may be replaced."""
    if owner := owner_of(folder.resolve()):
        raise InputError(f"run_dir: {folder} is part of the run or model in {owner}. Choose another folder.")
    if taken := [name for name in ("comparison.json", "comparison.png") if (folder / name).exists()]:
        try:
            read_json(folder / "comparison.json", "summary", "runs")
        except InputError:
            raise InputError(
                f"run_dir: {folder} is no comparison, and its {taken[0]} would be overwritten. Choose another."
            ) from None


def _train(settings: Settings) -> Path:
    """A finished run is opened too, so that changed settings or data are refused rather than reused."""
    assert settings.run_dir
    finished = (settings.run_dir / "metrics.json").exists()
    log.info(f"{'Reusing' if finished else 'Training'} {settings.run_dir}")
    if code := launch_apart("lockstep.training:train", settings, quiet=True):
        raise Exit(code)
    return settings.run_dir


def _alone(base: Settings, name: str, mix: Path) -> Settings:
    """The task gets the batches that it got in the mix, and about as many validations to choose from."""
    audit = read_json(mix / "audit.json", "steps", "validations")
    if not (steps := audit["steps"].get(name)):
        raise InputError(f"{name} got no steps in the mix. Train for longer, or raise its prob.")
    interval = math.ceil(steps / max(1, audit["validations"]))
    owner = base.tasks[base.tasks[name].joins or name]
    # All tasks on a file decide together which rows it holds out, so the others stay, with no steps.
    sharing = [other for other, spec in base.tasks.items() if isinstance(spec.val, float) and spec.train == owner.train]
    tasks: dict[str, Any] = {other: {"prob": 0.0, "joins": None} for other in sharing if name in sharing}
    tasks[name] = {"prob": None, "joins": None, "batch_size": owner.batch_size}
    alone = base.model_copy(update={"tasks": {each: base.tasks[each] for each in tasks}})
    return alone.changed(
        tasks=tasks,
        trainer={"max_steps": steps, "val_check_interval": interval},
    )


def _result(name: str, side: str, seed: int, run_dir: Path, earlier: Path | None = None) -> dict[str, Any]:
    saved = read_manifest(run_dir / "model")["tasks"][name]
    sets = read_json(run_dir / "metrics.json", "val")["val"].items()
    scores = [values[saved["metric"]] for key, values in sets if key.partition("/")[0] == name]
    runs = [run for run in (run_dir, earlier) if run]
    return {
        "task": name,
        "side": side,
        "seed": seed,
        "metric": saved["metric"],
        "higher_is_better": saved["higher_is_better"],
        "score": None if None in scores else sum(scores) / len(scores),
        "own_steps": sum(read_json(run / "audit.json", "steps")["steps"].get(name, 0) for run in runs),
        "all_steps": sum(map(_steps_of, runs)),
    }


def _steps_of(run_dir: Path) -> int:
    """The audit counts a step once for each task in it, so tasks that join another are left out."""
    tasks, steps = read_manifest(run_dir / "model")["tasks"], read_json(run_dir / "audit.json", "steps")["steps"]
    return sum(count for name, count in steps.items() if "joins" not in tasks[name]["spec"])
