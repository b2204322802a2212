"""The keys `keep_tasks` and `protection`."""

from pydantic import NonNegativeFloat

from lockstep.schema import Section, setting


class Protection(Section):
    weight: NonNegativeFloat = setting(1.0, "how firmly they are held to the earlier model's logits; 0 is not at all")
    rehearse: bool = setting(True, "they also get steps on their own training data, if it can still be found")
    unmarked_weight: float = setting(
        0.02, "how much it counts that an old row lacks a label that its file never had", ge=0, le=1
    )
    keep_options: bool = setting(True, "a task that is listed again keeps its options and lengths, unless they are set")


class UpdateKeys(Section):
    keep_tasks: bool = setting(False, "the other tasks of init_from stay in the new model, and are protected")
    protection: Protection = setting(Protection, "of the tasks that keep_tasks keeps", needs="keep_tasks")
