"""Which types of links the training data has between which types of entities."""

import json
from collections.abc import Iterable, Sequence

import numpy as np

from lockstep.readers.rows import Span
from lockstep.tasks.base import Task
from lockstep.tasks.relations.cells import Link

# Traits. The first is followed by an entity's type, and the second by a link's two entity types and its own, as JSON.
HAS_TYPE, HAS_LINK = "has an entity of the type ", "has a link of the types "


def traits_of_types(entities: Iterable[Span], links: Iterable[Link]) -> list[str]:
    traits = {HAS_TYPE + entity_type for *_, entity_type in entities}
    return sorted(traits | {HAS_LINK + json.dumps([link.head[2], link.tail[2], link.label]) for link in links})


class Constraints:
    """It is made from the traits in the survey of `task`.

    Attributes:
        seen: For a head's and a tail's entity type, the labels that link them in the training data.
    """

    def __init__(self, task: Task) -> None:
        self.task = task
        self.seen: dict[tuple[str, str], list[int]] = {}
        for trait in task.survey.traits:
            if trait.startswith(HAS_LINK):
                head, tail, label = json.loads(trait.removeprefix(HAS_LINK))
                if task.knows(label):
                    self.seen.setdefault((head, tail), []).append(task.label_ids[task.label_name(label)])

    def possible(self, names: Sequence[str], types: np.ndarray) -> np.ndarray:
        """[heads, tails, labels] for entities whose `types` index `names`. A type that training lacked is free."""
        by_type = np.ones((len(names), len(names), len(self.task.labels)), bool)
        known = [(number, name) for number, name in enumerate(names) if HAS_TYPE + name in self.task.survey.traits]
        for head, head_name in known if self.task.options["constrained"] else ():
            for tail, tail_name in known:
                by_type[head, tail] = False
                by_type[head, tail, self.seen.get((head_name, tail_name), [])] = True
        return by_type[types[:, None], types] & ~np.eye(len(types), dtype=bool)[..., None]
