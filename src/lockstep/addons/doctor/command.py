"""Check the data and the layout before a long run. It takes the settings that `train` takes.

  lockstep doctor task=mixed trainer.devices=4

It reads and tokenises the data, compares a few steps on one process with the same steps on your layout,
and times both. It fills the caches, so a later run needs no network. It exits non-zero on a fault.
"""

from dataclasses import replace

from lockstep.config.arguments import Arguments, key_of
from lockstep.config.checking import SWEEP_GROUPS, settings_from
from lockstep.distributed.launch import launch
from lockstep.settings import Settings

TRAINS = True


def run(arguments: Arguments) -> int:
    # A sweep's command line can be checked as it is. Where its jobs would run makes no difference here.
    words = tuple(word for word in arguments.words if not key_of(word).startswith(("hydra.launcher", *SWEEP_GROUPS)))
    arguments = replace(arguments, words=words)
    return launch("lockstep.addons.doctor.diagnosis:diagnose", settings_from(arguments, Settings))
