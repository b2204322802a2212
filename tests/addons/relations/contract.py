from tests.addons.relations.rows import record
from tests.support import corpus
from tests.support.contract import WITH_BF16, case


@case(steps=9, layouts=tuple(WITH_BF16))
def relations(lockstep, folder):
    """Links between a span finder's entities, a tagger's, and given ones."""
    keys = corpus.write_task(folder, "links", {"max_length": 16}, corpus.rows_from(record))
    tasks = {
        "marks": {"kind": "spans", **keys},
        "links": {"kind": "relations", "joins": "marks"},
        "tags": {"kind": "tagging", **keys},
        "tag_links": {"kind": "relations", "joins": "tags"},
        "given": {"kind": "relations", **keys},
    }
    return [corpus.task_override(folder, tasks)]
