"""Lightning callbacks, with one job each. The command line uses all of them, and your own `Trainer` may add any."""

from lockstep.callbacks.best_model import BestModel
from lockstep.callbacks.checkpointer import Checkpointer
from lockstep.callbacks.progress import ProgressReport
from lockstep.callbacks.run_folder import RunFolder
from lockstep.callbacks.safe_stop import SafeStop
from lockstep.callbacks.training_log import TrainingLog
from lockstep.callbacks.watchdog import Watchdog

__all__ = ["BestModel", "Checkpointer", "ProgressReport", "RunFolder", "SafeStop", "TrainingLog", "Watchdog"]
