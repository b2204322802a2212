"""`kind: spans`: entities in raw text that may nest, cross, or have several types."""

from lockstep.tasks.spans.task import Spans

__all__ = ["Spans"]
