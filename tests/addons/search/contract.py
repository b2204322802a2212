from tests.support import corpus, search
from tests.support.contract import WITH_BF16, case

ONE_ROW_LEFT = "data.batch_size=8"  # for the last batch of a pass, so that two of three ranks get none


def every_format(folder):
    """Also judgements by id, labelled and scored pairs, and two targets, of which a row may lack one."""
    pairs = [
        row | {"query-id": i, "corpus-id": i, "match": i % 2, "score": i % 5 / 4, "size": i % 3 or None}
        for i, row in enumerate(search.rows("search", "train"))
    ]
    unseen = [f"{row['p']} lima" for row in search.rows("search", "val")]
    texts = [{"id": i, "text": text} for i, text in enumerate([row["p"] for row in pairs] + unseen)]
    file, lookup = (str(corpus.write_rows(folder / f"{n}.jsonl", r)) for n, r in (("pairs", pairs), ("texts", texts)))
    by_id = {"text": ["query-id", "corpus-id"], "label": "match", "queries": lookup, "corpus": lookup}
    more = {
        "by_id": {"kind": "embedding", **by_id},
        "labelled": {"kind": "embedding", "text": ["q", "p"], "label": "match"},
        "scored": {"kind": "embedding", "text": ["q", "p"], "label": "score"},
        "targets": {"kind": "regression", "text": "q", "label": ["score", "size"]},
    }
    others = str(corpus.write_rows(folder / "others.jsonl", [row | {"q": f"{row['q']} lima"} for row in pairs]))
    asked = str(corpus.write_rows(folder / "asked.jsonl", [row | {"query-id": 17 + row["query-id"]} for row in pairs]))
    more = {name: task | {"train": file, "val": asked if name == "by_id" else others} for name, task in more.items()}
    return f"task=[{search.write(folder).removeprefix('task=')},{corpus.write_tasks(folder / 'more.yaml', more)}]"


@case(steps=21, layouts=(*WITH_BF16, "exact, float64"))
def search_kinds(lockstep, folder):
    return [every_format(folder), ONE_ROW_LEFT]


@case(steps=6)
def search_in_windows(lockstep, folder):
    names = ("search", "rerank")
    tasks = {name: corpus.write_task(folder, name, search.TASKS[name] | corpus.WINDOWS, search.rows) for name in names}
    return [corpus.task_override(folder, tasks), "tasks.rerank.max_length=11", ONE_ROW_LEFT]
