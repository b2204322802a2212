"""Score a saved model.

  lockstep evaluate run_dir=R [split=val] [output=F.json] [trainer.devices=4]
  lockstep evaluate run_dir=R split=test tasks.intent.test=new.csv
  lockstep evaluate run_dir=R tasks.intent.out_of_scope=other.txt
  lockstep evaluate run_dir=B against=A

`split` is val, test or train. The default is val, or test if no task has a val. `output` is shaped like metrics.json,
and `predictions` is a folder for the tables of scored rows. `against` is another model, which is scored on the same
rows. A classifier's `out_of_scope` is texts of no class, which it should not answer.
"""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

from lockstep import registry
from lockstep.addons.analysis.recorder import Recording
from lockstep.addons.analysis.slices import check_slices
from lockstep.addons.analysis.table import Table
from lockstep.addons.evaluate.against import Rival
from lockstep.addons.saved_runs import saved
from lockstep.addons.saved_runs.network import network_on_all_ranks, running, suited_to_the_gpu
from lockstep.addons.saved_runs.saved import SavedSettings, check_output, data_files, saved_settings
from lockstep.addons.tables.writing import output_format
from lockstep.config.arguments import Arguments
from lockstep.data.cache import Cache
from lockstep.data.prepare import Preparer, Splits
from lockstep.distributed.allocator import collecting_only_new_objects
from lockstep.distributed.launch import launch
from lockstep.distributed.layout import Layout
from lockstep.distributed.ranks import Ranks
from lockstep.errors import InputError
from lockstep.files import write_json
from lockstep.schema import Place
from lockstep.score_table import ScoreTable
from lockstep.scoring import Scorer
from lockstep.storage.manifest import read_manifest
from lockstep.storage.saved_model import saved_facts
from lockstep.tasks.base import Task


class EvaluateSettings(SavedSettings):
    split: Literal["train", "val", "test"] = "val"
    output: Place | None = None
    predictions: Place | None = None
    against: Place | None = None

    def used_keys(self) -> set[str]:
        running = saved.DEVICE_KEYS | saved.LAUNCH_KEYS | saved.SPEED_KEYS | saved.BATCH_KEYS | saved.LOOP_KEYS
        return running | saved.DATA_SET_KEYS


def run(arguments: Arguments) -> int:
    settings = saved_settings(arguments, EvaluateSettings)
    if not arguments.value("split") and all(spec.val is None for spec in settings.tasks.values()):
        settings = settings.changed(split="test")
    check_output(settings.output, data_files(settings))
    check_output(settings.predictions, folder=True)
    output_format(settings.output, ["json"])
    if settings.predictions and settings.predictions.is_file():
        raise InputError(f"predictions: {settings.predictions} is a file. Give a folder's name.")
    return launch("lockstep.addons.evaluate.command:evaluate", settings)


@collecting_only_new_objects()
def evaluate(settings: EvaluateSettings, layout: Layout) -> None:
    """One rank's part."""
    ranks, settings = Ranks(layout.rank, layout.world_size), suited_to_the_gpu(settings, layout)
    network = network_on_all_ranks(settings, layout)
    rival = Rival(settings, settings.against, network, layout) if settings.against else None
    preparer = Preparer(settings.data.root, Cache(settings.data.cache_dir), scored=[settings.split])
    tasks = {name: network.tasks[name] for name in settings.tasks}

    def read() -> Splits:
        seen = preparer.seen_by(settings.model_dir, tasks.values())
        splits = replace(preparer, seen=seen).splits(tasks, (settings.split,))
        if not splits[settings.split]:
            raise InputError(f"No task has a {settings.split} set. Give one with tasks.NAME.{settings.split}=FILE.")
        check_slices(splits, preparer.cache)
        files = [file for feed in splits[settings.split].values() for file in feed.docs.source.files]
        check_output(settings.output, files)
        if settings.predictions:
            for name in splits[settings.split]:
                check_output(Table(settings.predictions, settings.split, name).path, [*files, *data_files(settings)])
        return splits

    splits = ranks.rank_zero_first(read)
    facts = saved_facts(settings.model_dir) or read_manifest(settings.model_dir)["onnx"]
    with running(settings, layout) as (loading, timer), TemporaryDirectory() as temporary:
        scorer = Scorer(network, loading, ranks, settings.trainer.precision, timer.beat)
        tables = settings.predictions or Path(temporary)
        metrics = {"step": facts["step"], **_results(scorer, tasks, splits, tables, settings.data.root)}
        table = ScoreTable(metrics, tasks)
        table.show()
        table.show_details()
        if rival:
            metrics |= rival.compare(scorer, splits, metrics, tables, preparer)
    if output := settings.output:
        ranks.on_rank_zero(lambda: write_json(output, metrics))


def _results(scorer: Scorer, tasks: dict[str, Task], splits: Splits, tables: Path, root: Path) -> dict[str, Any]:
    """What a run's `metrics.json` holds, but for the step."""
    recording, rejection = Recording(scorer, splits, tables), None
    if "confidence" in registry.addons():
        from lockstep.addons.confidence.feature import out_of_scope_feeds
        from lockstep.addons.confidence.rejection import Rejection

        rejection = Rejection(scorer, splits, scorer.ranks.on_every_rank(lambda: out_of_scope_feeds(tasks, root)))
    scores = scorer.scores(splits, [each.observe for each in (recording, rejection) if each])
    recording.write()
    return scores | recording.summary(scores) | (rejection.section() if rejection else {})
