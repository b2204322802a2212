"""Rewrites what earlier releases saved into today's form. No other code knows that there were earlier releases.

`tests/stored/` has an example of each format.
"""

from lockstep.addons.migrations.checkpoints import upgrade_checkpoint, upgraded_arguments
from lockstep.addons.migrations.configs import upgraded_tasks
from lockstep.addons.migrations.identities import tasks_of_identity, upgraded_identity
from lockstep.addons.migrations.manifests import upgraded_manifest

__all__ = [
    "tasks_of_identity",
    "upgrade_checkpoint",
    "upgraded_arguments",
    "upgraded_identity",
    "upgraded_manifest",
    "upgraded_tasks",
]
