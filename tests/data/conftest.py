import pytest

from lockstep.data.cache import Cache
from lockstep.data.prepare import Preparer
from lockstep.tasks.spec import TaskSpec
from lockstep.tasks.tokenizer import Tokenizer
from tests.support import corpus, encoders


@pytest.fixture
def prepare(tmp_path):
    """The splits of tasks that are given by name, with no model."""
    tokenizer = Tokenizer(encoders.tokenizer("bert"))

    def splits(root=tmp_path, seed=0, split_seed=0, **tasks):
        preparer = Preparer(root, Cache(tmp_path / "cache"), seed, split_seed)
        return preparer.splits(
            {name: preparer.task(name, TaskSpec(**keys), tokenizer, 48) for name, keys in tasks.items()}
        )

    return splits


@pytest.fixture
def task(tmp_path):
    """The keys of a task that holds out a share of these records."""

    def keys(records, **more):
        file = corpus.write_rows(tmp_path / "rows.jsonl", records)
        return {"kind": "classification", "train": str(file), "val": 0.2} | more

    return keys
