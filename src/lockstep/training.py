"""One rank's part of `train`: check, agree, open the folder, fit, score."""

import logging
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from lockstep import run_folder
from lockstep.assembly import Job, assemble, loading, place
from lockstep.checkpoints import LAST, load_checkpoint
from lockstep.config.composing import as_yaml
from lockstep.distributed.ranks import Ranks
from lockstep.distributed.watchdog import Watchdog
from lockstep.distributed.zero import load_deepspeed
from lockstep.errors import InputError
from lockstep.files import read_json, write_json, write_text
from lockstep.fitting import fit
from lockstep.model.saving import load_network, save_description, saved_facts
from lockstep.report.findings import examine
from lockstep.report.overview import show_overview
from lockstep.report.page import write_report
from lockstep.report.terminal import log_to_file, show_scores
from lockstep.settings import Settings

log = logging.getLogger(__name__)


def train(settings: Settings, ranks: Ranks) -> None:
    job = prepare(settings, ranks)
    run_dir = ranks.on_rank_zero(lambda: settings.run_dir or run_folder.default_run_dir(settings.digest()))
    with ExitStack() as held:
        if ranks.on_rank_zero(lambda: run_folder.claim(run_dir, job.identity, held)):
            log.info(f"The run in {run_dir} has finished, and is left as it is.")
            return ranks.on_rank_zero(lambda: show_scores(read_json(run_dir / "metrics.json")))
        checkpoint = ranks.on_every_rank(lambda: _checkpoint(run_dir, settings, job))
        log_to_file(run_dir / "train.log")
        ranks.on_rank_zero(lambda: _describe(job, settings, ranks, run_dir, checkpoint))
        with Watchdog(settings.timeout_s, ranks.rank, ranks.world_size, run_dir) as watchdog:
            if not checkpoint.get("finished"):
                fit(job, settings, ranks, run_dir, checkpoint, watchdog)
            _finish(job, settings, ranks, run_dir, watchdog)


def prepare(settings: Settings, ranks: Ranks) -> Job:
    if settings.strategy.name == "deepspeed":
        ranks.on_every_rank(lambda: load_deepspeed(ranks.layout.cuda))
    torch.manual_seed(settings.seed % 2**63)  # for users' own code; Lockstep's draws are all keyed
    job = ranks.rank_zero_first(lambda: assemble(settings))
    _agree(job, settings, ranks)
    return job


def _agree(job: Job, settings: Settings, ranks: Ranks) -> None:
    """Ranks that differ would hang at the first step that only some of them take part in."""
    layout = {
        "run_dir": str(settings.run_dir),
        "strategy": settings.strategy.model_dump(),
        "data.micro_batch_size": settings.data.micro_batch_size,
        "trainer.log_every_n_steps": settings.trainer.log_every_n_steps,
        "checkpoint.every_n_steps": settings.checkpoint.every_n_steps,
        "the planned steps per task": job.plan.counts(job.plan.steps),
    }
    first, *others = ranks.all_gather(job.identity | layout | run_folder.versions())

    def compare() -> None:
        for rank, other in enumerate(others, 1):
            if found := run_folder.differences(first, other):
                raise InputError(f"Ranks 0 and {rank} disagree on {found}. All need the same settings and files.")

    ranks.on_rank_zero(compare)


def _checkpoint(run_dir: Path, settings: Settings, job: Job) -> dict[str, Any]:
    """The run's own checkpoint wins, or every requeue would go back to `ckpt_path`."""
    if not (run_dir / run_folder.RECORD).exists():
        raise InputError(f"run_dir: {run_dir} is not the folder that rank 0 sees. Put it on a shared file system.")
    if (run_dir / LAST).exists():
        return load_checkpoint(run_dir / LAST)
    if settings.ckpt_path is None:
        return {}
    checkpoint = load_checkpoint(settings.ckpt_path)
    if found := run_folder.differences(checkpoint["identity"], job.identity):
        raise InputError(f"ckpt_path: its run differs in {found}. To start from its weights, use init_from.")
    if checkpoint["finished"]:
        raise InputError("ckpt_path: its run has finished. To train on from its model, use init_from.")
    if checkpoint["audit"]["validations"] and settings.checkpoint.select == "best":
        log.warning("a checkpoint holds no earlier model, so the best is chosen among the steps still to come.")
    return checkpoint


def _describe(job: Job, settings: Settings, ranks: Ranks, run_dir: Path, checkpoint: dict[str, Any]) -> None:
    write_text(run_dir / "config.yaml", as_yaml(settings.model_dump(mode="json") | {"run_dir": str(run_dir)}))
    if saved_facts(run_dir / "model") is None:
        save_description(job.network, run_dir / "model", settings.seed)
    where = f"{ranks.world_size} {'GPU' if ranks.layout.cuda else 'CPU rank'}{'s' * (ranks.world_size > 1)}"
    log.info(f"Training {settings.model.encoder} on {where}, in {run_dir}")
    show_overview(job.splits, job.plan)
    if checkpoint:
        log.info(f"Resuming after step {checkpoint['global_step']}.")


def _finish(job: Job, settings: Settings, ranks: Ranks, run_dir: Path, watchdog: Watchdog) -> None:
    """Score the model as it was saved. `metrics.json` comes last, and marks the run as finished."""
    settings = settings.in_full_precision()  # as `evaluate`, `predict` and an exported model will run
    watchdog.beat("loading the saved model", slow=True)
    network = place(ranks.on_every_rank(lambda: load_network(run_dir / "model")), settings, ranks)
    splits = {split: job.splits[split] for split in ("val", "test")}
    scores, findings = examine(network, splits, loading(settings, ranks), settings.trainer.precision, ranks, watchdog)
    watchdog.beat("writing the report", slow=True)

    def write() -> None:
        metrics = {"step": (saved_facts(run_dir / "model") or {})["step"], **scores}
        last = load_checkpoint(run_dir / LAST)
        write_json(run_dir / "audit.json", last["audit"])
        write_report(run_dir, metrics, last["history"], last["audit"], job.plan, job.splits, findings)
        write_json(run_dir / "metrics.json", metrics)
        show_scores(metrics)
        log.info(f"The model, the scores and report.html are in {run_dir}")

    ranks.on_rank_zero(write)
