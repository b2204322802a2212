"""Check the data and the layout before a long run. It takes the settings that `train` takes.

  lockstep doctor task=mixed trainer.devices=4

It reads and tokenises the data, compares a few steps on one process with the same steps on your layout,
and times both. It fills the caches, so a later run needs no network. It exits non-zero on a fault.
"""

from lockstep.config.arguments import Arguments
from lockstep.config.checking import settings_from
from lockstep.distributed.launch import launch
from lockstep.settings import Settings


def run(arguments: Arguments) -> int:
    return launch("lockstep.addons.doctor.diagnosis:diagnose", settings_from(arguments, Settings))
