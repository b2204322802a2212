"""Rewrites what earlier releases saved into today's form. No other code knows that there were earlier releases.

`tests/stored/` has an example of each format.
"""

from lockstep.storage.migrations.checkpoints import upgrade_checkpoint, upgraded_arguments
from lockstep.storage.migrations.configs import upgraded_tasks
from lockstep.storage.migrations.identities import tasks_of_identity, upgraded_identity
from lockstep.storage.migrations.manifests import upgraded_manifest

__all__ = [
    "tasks_of_identity",
    "upgrade_checkpoint",
    "upgraded_arguments",
    "upgraded_identity",
    "upgraded_manifest",
    "upgraded_tasks",
]
