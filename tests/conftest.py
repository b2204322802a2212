import logging
import os
from pathlib import Path

import pytest
from hypothesis import settings as hypothesis_settings

from tests.support import corpus, encoders
from tests.support.commands import Commands

hypothesis_settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
hypothesis_settings.load_profile("seeded")

SHARED = Path(__file__).parents[2] / "shared"


def pytest_collection_modifyitems(items):
    if os.environ.get("LOCKSTEP_FULL_TESTS") != "1":
        for item in items:
            if item.get_closest_marker("full"):
                reason = "needs public data, a download, an extra or root; set LOCKSTEP_FULL_TESTS=1"
                item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture(scope="session")
def home(tmp_path_factory):
    """A folder with a tiny encoder, a file of every kind, and `all.yaml`, which mixes them."""
    folder = tmp_path_factory.mktemp("home")
    encoders.build("bert", folder / "bert")
    corpus.write(folder)
    return folder


@pytest.fixture(scope="session")
def lockstep(home):
    return Commands(home)


@pytest.fixture(scope="session")
def trained(lockstep):
    """A finished run of every kind, which has learnt enough to get some rows right and some wrong."""
    return lockstep.train(
        "trainer.max_steps=300",
        "optim.lr=1e-2",
        "model.dropout=0",
        "optim.head_lr_factor=3",
        "trainer.val_check_interval=100",
    )


@pytest.fixture
def restored_messages():
    """`lockstep.train` sends messages to the terminal. Other tests expect them in `caplog`."""
    yield
    logger = logging.getLogger("lockstep")
    logger.handlers, logger.propagate = [], True
    logger.setLevel(logging.NOTSET)
