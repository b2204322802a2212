"""The keys of distillation, for the run and for a task."""

from typing import Annotated

from pydantic import Field

from lockstep.schema import Place, Section, Source, setting


class RunTeacher(Section):
    teacher: Place | None = setting(None, "a run or a model/ folder to distil from", "content")


class TeacherKeys(Section):
    teacher: str | None = setting(None, "a run or a model/ folder to distil this task from", "content")
    teacher_weight: Annotated[float, Field(gt=0, le=1)] = setting(0.5, "the teacher's share of the loss")
    teacher_temperature: Annotated[float, Field(gt=0)] = setting(2.0, "divides the logits of teacher and student")
    unlabelled: Source | None = setting(None, "further texts, which only the teacher labels", "content")
