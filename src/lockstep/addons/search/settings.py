"""The task keys `queries` and `corpus`, which hold the texts of judgements by id."""

from typing import Annotated, Self

from pydantic import model_validator

from lockstep.schema import ForSomeReaders, Section, Source, setting

Lookup = Annotated[Source | None, ForSomeReaders("does not look up ids", inherited=True)]


class LookupKeys(Section):
    queries: Lookup = setting(None, "the text of each id in the column of queries", "content")
    corpus: Lookup = setting(None, "the text of each id in the columns of passages", "content")

    @model_validator(mode="after")
    def _lookups_need_a_table(self) -> Self:
        if getattr(self, "streaming", False) and (self.queries or self.corpus):
            raise ValueError("a stream cannot look up ids in `queries` or `corpus`. Set `streaming: false`")
        return self
