"""One rank's part of `doctor`. Its trials run the real training loop, on the layout and on one process."""

import logging
import math
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import LambdaCallback

from lockstep.callbacks import Checkpointer, TrainingLog, Watchdog
from lockstep.callbacks.gpu_advice import advice_on_settings, advice_on_tokens
from lockstep.data.checks import Verdict, inspect_data
from lockstep.data.overview import show_overview
from lockstep.distributed.gpus import show_choice
from lockstep.distributed.layout import Layout
from lockstep.distributed.ranks import Ranks
from lockstep.settings import Mixing, Settings
from lockstep.storage.checkpoints import LAST, load_checkpoint
from lockstep.terminal import show_table, silenced
from lockstep.training import Job, build, build_on_all_ranks

log = logging.getLogger(__name__)

WARM_STEPS, TIMED_STEPS = 3, 9
FLOAT32_FAMILIES = {"modernbert", "qwen3", "xlm"}  # they compute partly in float32 whatever the precision
LOSS_ROUNDING = {32: 1e-3, 16: 5e-2}  # by bits: the relative difference in a loss that rounding may cause


def diagnose(settings: Settings, layout: Layout) -> int:
    ranks, job = _ranks(layout), build_on_all_ranks(settings, layout, settings.run_dir or Path())
    show_overview(job.splits, job.plan, job.data.training_feeds)
    verdicts = ranks.on_rank_zero(lambda: list(inspect_data(job.splits)))
    show_choice(settings, job.settings, layout)
    verdicts += [Verdict("warning", "GPU", advice) for advice in advice_on_settings(settings, job.settings, layout)]
    settings = job.settings.changed(early_stopping={"patience": None}, checkpoint={"every_n_steps": None})
    settings = settings.changed(tasks={name: {"accept_doubts": True} for name in settings.tasks})
    settings = settings.model_copy(update={"loggers": {}, "callbacks": {}})
    log.info(f"Comparing a few steps on one process and on {_layout_name(ranks)}.")
    verdicts += _compare_weights(settings, layout, job)
    log.info("Training and validating with the precision and the kernels that the run will use.")
    verdicts += _check_real_settings(settings, layout, job)
    log.info("Timing them.")
    verdicts += _compare_speed(settings, layout, job)
    verdicts.append(Verdict("ok", "caches", f"the encoder is on disk, and the tokens are in {settings.data.cache_dir}"))
    show_table("Findings", ["", "check", "finding"], verdicts, text_columns=3)
    faults = sum(verdict.level == "FAULT" for verdict in verdicts)
    log.info(f"{faults} fault{'s' * (faults > 1)} to fix before training." if faults else "No faults.")
    return int(faults > 0 and ranks.rank == 0)


def _layout_name(ranks: Ranks) -> str:
    return f"{ranks.world_size} ranks" if ranks.world_size > 1 else "micro-batches"


def _ranks(layout: Layout) -> Ranks:
    return Ranks(layout.rank, layout.world_size)


def _trial(settings: Settings, layout: Layout) -> dict[str, Any]:
    """Train in a scratch folder, with no model saved or scored. Rank 0 gets the last checkpoint, and how it ran."""
    with silenced(), tempfile.TemporaryDirectory() as folder:
        job = _ranks(layout).rank_zero_first(lambda: build(settings, layout, Path(folder)))
        trainer: Any = job.trainer
        trainer.callbacks = [
            each for each in trainer.callbacks if isinstance(each, Watchdog | TrainingLog | Checkpointer)
        ]
        encoder = job.network.encoder
        how: dict[str, Any] = {}
        note = LambdaCallback(on_train_start=lambda *_: how.update(mode=encoder.mode, fallbacks=encoder.fallbacks))
        trainer.callbacks.append(note)
        trainer.fit(job.model, datamodule=job.data)
        return load_checkpoint(Path(folder) / LAST) | how if layout.rank == 0 else {}


def _trial_alone(settings: Settings, layout: Layout) -> dict[str, Any]:
    alone = replace(layout, devices=1, nodes=1, node=0, local_rank=0, gpus=layout.gpus[:1], cpus=Ranks().cpu_share())
    threads = torch.get_num_threads()
    torch.set_num_threads(alone.cpus)
    try:
        return _trial(settings.changed(strategy={"name": "auto"}), alone)
    finally:
        torch.set_num_threads(threads)


def _short(settings: Settings, job: Job, ranks: Ranks) -> Settings:
    """A few small steps in which every task comes up, and a validation."""
    steps, listed = max(4, 2 * len(job.plan.active)), settings.tasks.keys() & job.plan.tasks
    trial = settings.changed(
        data={"batch_size": 2 * ranks.world_size + 3},  # small, and it does not divide
        tasks={name: {"prob": None if name in job.plan.active else 0.0, "batch_size": None} for name in listed},
        trainer={"max_steps": steps, "val_check_interval": steps, "limit_val_batches": 2, "log_every_n_steps": 1},
    )
    return trial.model_copy(update={"mixing": Mixing(policy="round_robin")})


def _differing_loss(one: dict[str, Any], other: dict[str, Any], relative: float, absolute: float) -> Any:
    """The name and the two values of the first loss that differs between two trials, or None."""
    for row, other_row in zip(one["history"], other["history"], strict=True):
        for key in filter(lambda key: key.endswith("/loss"), row | other_row):
            values = row.get(key, math.nan), other_row.get(key, math.nan)
            if not math.isclose(*values, rel_tol=relative, abs_tol=absolute):
                return key, *values
    return None


def _compare_weights(settings: Settings, layout: Layout, job: Job) -> list[Verdict]:
    ranks = _ranks(layout)
    deepspeed = settings.strategy.name == "deepspeed"
    tolerance = 1e-4 if deepspeed or job.network.encoder.family in FLOAT32_FAMILIES else 1e-9
    precision = "32-true" if deepspeed else "64-true"
    if settings.exact:
        tolerance, precision = 0.0, settings.trainer.precision
    # Dropout stays on, unless its masks cannot be the same on every layout.
    if settings.model.packed:
        job.network.encoder.pack()
    unkeyed = None if settings.exact else job.network.encoder.keyed_dropout_gap()
    plain = settings if settings.exact else settings.in_full_precision()  # fused kernels have no float64
    trial = _short(plain, job, ranks).changed(
        model={"attention": "grouped", "compile": None} | ({"dropout": 0.0} if unkeyed else {}),
        trainer={"precision": precision},
    )
    steps = trial.trainer.max_steps
    sizes = (None, None) if settings.exact else (settings.data.micro_batch_size if ranks.world_size > 1 else 2, 16)
    split = _trial(trial.changed(data={"micro_batch_size": sizes[0]}), layout)

    def judge() -> Iterator[Verdict]:
        whole = _trial_alone(trial.changed(data={"micro_batch_size": sizes[1], "num_workers": 0}), layout)
        gap = max(
            float((weight - whole["state_dict"][name]).abs().max()) for name, weight in split["state_dict"].items()
        )
        dropout = f"dropout off, since {unkeyed}" if unkeyed else "dropout on"
        finding = f"one process and {_layout_name(ranks)} differ by {gap:.0e} after {steps} steps, with {dropout}"
        yield Verdict("ok" if gap <= tolerance else "FAULT", "weights", f"{finding} (limit {tolerance:.0e})")
        if found := _differing_loss(whole, split, 10 * tolerance, tolerance):
            cause = "a kind's loss must be a sum over examples. If it depends on the others, set `loss_over`"
            yield Verdict("FAULT", "losses", "{} is {:.6g} on one process and {:.6g} split: {}".format(*found, cause))
        else:
            yield Verdict("ok", "losses", "equal in training and validation")

    return ranks.on_rank_zero(lambda: list(judge()))


def _check_real_settings(settings: Settings, layout: Layout, job: Job) -> list[Verdict]:
    """Compare the run's own precision, kernel and compiler with padded float32, and show any fallback."""
    ranks, options = _ranks(layout), settings.trainer
    short = _short(settings, job, ranks).changed(model={"dropout": 0.0})  # the flash kernel draws its own masks
    real = _trial(short, layout)
    plain = _trial(short.in_full_precision().changed(model={"packed": False, "compile": None}), layout)

    def judge() -> Iterator[Verdict]:
        how = f"{options.precision}, {real['mode']}"
        limit = LOSS_ROUNDING[16 if "16" in options.precision or options.tf32 else 32]
        if found := _differing_loss(real, plain, limit, limit):
            yield Verdict("FAULT", "settings", "with {}, {} is {:.4g}, and padded it is {:.4g}".format(how, *found))
        else:
            yield Verdict("ok", "settings", f"{how}: losses within {limit:.1%} of padded float32")
        yield from (Verdict("warning", "fallback", fallback) for fallback in real["fallbacks"])

    return ranks.on_rank_zero(lambda: list(judge()))


def _compare_speed(settings: Settings, layout: Layout, job: Job) -> list[Verdict]:
    ranks = _ranks(layout)
    options = {"max_steps": WARM_STEPS + TIMED_STEPS, "limit_val_batches": 0, "log_every_n_steps": WARM_STEPS}
    timed = settings.changed(trainer=options)
    many = _trial(timed, layout)
    exchange_s = _exchange_time(job, layout)

    def judge() -> Iterator[Verdict]:
        speed, wait = _pace(many)
        finding = f"{speed:,.0f} tokens/s"
        if ranks.world_size > 1:
            per_device = settings.data.micro_batch_size or math.ceil(settings.data.batch_size / ranks.world_size)
            alone = (
                timed.changed(data={"micro_batch_size": per_device}) if layout.cuda and not settings.exact else timed
            )
            finding += f", a speed-up of {speed / _pace(_trial_alone(alone, layout))[0]:.2f} over one process"
        loads = [rank["tokens"] for rank in many["audit"]["ranks"]]
        exchange = exchange_s * speed * options["max_steps"] / sum(loads)
        limits = {
            f"waiting for data ({wait:.0%} of the time): raise data.num_workers": wait,
            f"exchanging gradients ({exchange:.0%} of a step): raise data.batch_size": exchange,
            "uneven loads: give each rank more rows": 1 - sum(loads) / (len(loads) * max(loads)),
        }
        limit, share = max(limits.items(), key=lambda item: item[1])
        if ranks.world_size > 1 and not layout.cuda and layout.nodes == 1:
            limit = "the cores, which CPU ranks only divide" + (f", and {limit}" if share > 0.15 else "")
        elif share <= 0.15:
            limit = "computation"
        yield Verdict("warning" if share > 0.15 else "ok", "speed", f"{finding}; limited by {limit}")
        tokens = sum(loads) / len(loads) / options["max_steps"]
        yield from (
            Verdict("warning", "GPU", each) for each in advice_on_tokens(tokens, settings.data.batch_size, layout)
        )

    return ranks.on_rank_zero(lambda: list(judge()))


def _pace(checkpoint: dict[str, Any]) -> tuple[float, float]:
    """Tokens per second and the share of time spent waiting for data, after the warm-up."""
    rows = checkpoint["history"][1:]
    speed, wait = (sum(row[key] for row in rows) / len(rows) for key in ("speed/tokens_per_s", "speed/data_wait"))
    return speed, wait


def _exchange_time(job: Job, layout: Layout) -> float:
    if layout.world_size == 1:
        return 0.0
    gradients = torch.zeros(sum(parameter.numel() for parameter in job.network.parameters()), device=layout.device)
    times = []
    for _ in range(3):
        start = time.perf_counter()
        dist.all_reduce(gradients)
        gradients[0].item()
        times.append(time.perf_counter() - start)
    return min(times)
