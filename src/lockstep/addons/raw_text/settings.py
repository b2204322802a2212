"""The task key `offsets`."""

from typing import Annotated, Literal

from lockstep.schema import ForSomeReaders, Section, setting

OffsetsValue = Literal["characters", "characters_inclusive", "utf16", "utf16_inclusive", "words", "words_inclusive"]


class OffsetsKey(Section):
    offsets: Annotated[OffsetsValue | None, ForSomeReaders("has no spans", inherited=True)] = setting(
        None, "what a span's numbers count: characters, utf16 or words, with _inclusive if its end is the last one"
    )
