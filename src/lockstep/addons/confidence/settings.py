"""The task key `out_of_scope`."""

from lockstep.schema import Section, Source, setting


class OutOfScopeKeys(Section):
    out_of_scope: Source | None = setting(None, "texts of no class, which a classifier should not answer", "content")
