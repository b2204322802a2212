"""The options that say which scored spans or links are predicted."""

from lockstep.tasks.base import Task


def check_decoding_options(task: Task) -> None:
    """Refuse a `threshold` or a `constrained` that cannot work."""
    threshold, constrained = task.options["threshold"], task.options["constrained"]
    if not (isinstance(threshold, float) and 0 < threshold < 1):
        raise task.error("options.threshold", f"{threshold!r:.60} is not a number between 0 and 1.")
    if not isinstance(constrained, bool):
        raise task.error("options.constrained", f"{constrained!r:.60} is neither true nor false.")
