import random

from tests.support import corpus
from tests.support.contract import case


@case()
def abstaining(lockstep, folder):
    rng = random.Random(0)
    (folder / "other.txt").write_text("\n".join(corpus.sentence(rng, rng.choice(corpus.PLACES)) for _ in range(9)))
    test = corpus.write_rows(folder / "test.jsonl", corpus.rows_from(corpus.classification)("colour", "test"))
    keys = (f"out_of_scope={folder / 'other.txt'}", f"test={test}", "options.abstain=0.3", "truncate=false")
    return [lockstep.tasks("colour"), *(f"tasks.colour.{key}" for key in keys)]
