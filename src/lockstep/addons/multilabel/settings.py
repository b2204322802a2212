"""The task key `separator`."""

from typing import Annotated

from pydantic import Field

from lockstep.schema import ForSomeReaders, Section, setting


class SeparatorKey(Section):
    separator: Annotated[Annotated[str, Field(min_length=1)] | None, ForSomeReaders("has no lists of labels")] = (
        setting(None, "what stands between the labels in a cell")
    )
