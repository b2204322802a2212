"""Write one folder per task that plain `transformers` loads.

lockstep export run_dir=R output=DIR [name=TASK]
"""

import logging

from lockstep.commands.saved import SavedSettings, check_output, data_files, saved_settings
from lockstep.config.arguments import Arguments
from lockstep.errors import InputError, suggest
from lockstep.files import read_json
from lockstep.report.terminal import quiet_libraries
from lockstep.settings import Place

log = logging.getLogger(__name__)


class ExportSettings(SavedSettings):
    output: Place
    name: str | None = None


def run(arguments: Arguments) -> int:
    settings = saved_settings(arguments, ExportSettings)
    check_output(settings.output, data_files(settings), folder=True)
    if settings.name not in (None, *settings.tasks):
        raise InputError(f"name: the model has no task {settings.name!r}. {suggest(settings.name, settings.tasks)}")
    from lockstep.model.exporting import check_target, export_task
    from lockstep.model.manifest import read_manifest
    from lockstep.model.saving import load_network

    quiet_libraries()
    names = [settings.name] if settings.name else list(settings.tasks)
    for name in names:
        check_target(settings.output / name)
    network = load_network(settings.model_dir, settings.trust_code)
    scored = settings.model_dir.parent / "metrics.json"
    metrics = read_json(scored) if scored.is_file() else {}
    for name in names:
        export_task(network, name, settings.output / name, read_manifest(settings.model_dir)["encoder"], metrics)
        log.info(f"Wrote {settings.output / name}")
    return 0
