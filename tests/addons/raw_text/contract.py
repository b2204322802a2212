from tests.support import corpus
from tests.support.contract import case


def row(rng, i):
    before, place = " ".join(corpus.words(rng, 1, 18)) + " ", f"new {rng.choice(corpus.PLACES)}"
    return {"text": f"{before}{place}?", "label": [[len(before), len(before + place), ["CITY", "STOP"][i % 2]]]}


@case()
def tagging_of_raw_text(lockstep, folder):
    task = corpus.write_task(folder, "places", {"kind": "tagging", "max_length": 16}, corpus.rows_from(row))
    return [corpus.task_override(folder, {"places": task})]
