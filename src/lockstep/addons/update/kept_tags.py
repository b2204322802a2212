"""Keeps the types of entities that a tagger knew, and that an update's data lacks."""

import copy

import numpy as np
from torch import Tensor

from lockstep.readers.tag_roles import role_and_type
from lockstep.tasks.base import Task
from lockstep.tasks.batch import Batch
from lockstep.tasks.tagging import UNSEEN, Tagging


def with_tags_from(task: Tagging, earlier: Task, logits: Tensor, batch: Batch) -> Batch:
    """A word outside all entities takes the earlier model's tag, if that is of a type that this data lacks."""
    lacking = {role_and_type(tag)[1] for tag in task.survey.inherited}
    lacking -= {role_and_type(tag)[1] for tag in task.survey.counts}
    ids = task.labels.ids
    outside = [ids[tag] for tag in task.labels if role_and_type(tag)[0] == "O"]
    added = [ids.get(tag, UNSEEN) if role_and_type(tag)[1] in lacking else UNSEEN for tag in earlier.labels]
    tags = np.array(added)[logits.argmax(-1).numpy()]
    completed = copy.copy(batch)
    completed.target = np.where(np.isin(batch.target, outside) & (tags != UNSEEN), tags, batch.target)
    return completed
