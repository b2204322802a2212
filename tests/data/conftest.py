import pytest

from lockstep.data.cache import Cache
from lockstep.data.prepare import Preparer
from lockstep.tasks.labels import Decisions
from lockstep.tasks.spec import TaskSpec
from lockstep.tasks.tokenizer import Tokenizer
from tests.support import corpus, encoders


@pytest.fixture
def prepare(tmp_path):
    """The splits of tasks that are given by name, with no model."""
    tokenizer = Tokenizer(encoders.tokenizer("bert"))

    def splits(root=tmp_path, split_seed=0, **tasks):
        preparer = Preparer(root, Cache(tmp_path / "cache"), split_seed)
        built = {
            name: preparer.task(name, TaskSpec(**keys), tokenizer, Decisions(48, keys.get("truncate") or False))
            for name, keys in tasks.items()
        }
        return preparer.splits(built)

    return splits


@pytest.fixture
def task(tmp_path):
    """The keys of a task that holds out a share of these records."""

    def keys(records, **more):
        file = corpus.write_rows(tmp_path / "rows.jsonl", records)
        return {"kind": "classification", "train": str(file), "val": 0.2} | more

    return keys
