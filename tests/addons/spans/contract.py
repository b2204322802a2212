from tests.addons.spans.rows import record
from tests.support import corpus
from tests.support.contract import WITH_BF16, case


@case(layouts=tuple(WITH_BF16))
def spans(lockstep, folder):
    """Alone, so that a row's windows can be parted, and joined by a classifier."""
    task = corpus.write_task(folder, "marks", {"kind": "spans", "max_length": 16}, corpus.rows_from(record))
    joined = {"kind": "classification", "joins": "marks", "label": "colour", "truncate": False}
    return [corpus.task_override(folder, {"alone": task, "marks": task, "colour": joined})]
