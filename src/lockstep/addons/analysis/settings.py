"""The task key `slices`."""

from lockstep.schema import Columns, Section, setting


class SliceKeys(Section):
    slices: Columns | None = setting(None, "columns by whose values the val and test sets are also scored", "nothing")

    @property
    def slice_columns(self) -> tuple[int | str, ...]:
        if self.slices is None:
            return ()
        return tuple(dict.fromkeys(self.slices)) if isinstance(self.slices, list) else (self.slices,)

    @property
    def scoring_columns(self) -> dict[str, tuple[int | str, ...]]:
        return {**super().scoring_columns, "slices": self.slice_columns}  # type: ignore[misc]
