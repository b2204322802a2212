"""Score a saved model.

  lockstep evaluate run_dir=R [split=val] [output=F.json] [trainer.devices=4]
  lockstep evaluate run_dir=R split=test tasks.intent.test=new.csv

`split` is val, test or train. `output` is shaped like metrics.json.
"""

from typing import Literal

from lockstep.commands import saved
from lockstep.commands.saved import SavedSettings, check_output, data_files, saved_settings
from lockstep.config.arguments import Arguments
from lockstep.distributed.launch import launch
from lockstep.settings import Place


class EvaluateSettings(SavedSettings):
    split: Literal["train", "val", "test"] = "val"
    output: Place | None = None

    def used_keys(self) -> set[str]:
        running = saved.DEVICE_KEYS | saved.LAUNCH_KEYS | saved.SPEED_KEYS | saved.BATCH_KEYS | saved.LOOP_KEYS
        return running | saved.DATA_SET_KEYS


def run(arguments: Arguments) -> int:
    settings = saved_settings(arguments, EvaluateSettings)
    check_output(settings.output, data_files(settings))
    return launch("lockstep.commands.inference:evaluate", settings)
