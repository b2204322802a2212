"""`kind: tagging`: a tag for each word, and the entities that those tags mark."""

from lockstep.tasks.tagging.task import Tagging

__all__ = ["Tagging"]
