"""Typed, directed links between the entities of a text."""

from lockstep.tasks.relations.task import Relations

__all__ = ["Relations"]
