import gc
import logging
import os
from pathlib import Path

# Triton reads this when it is imported, which torch does. It lets the fused kernels run on the CPU.
os.environ["TRITON_INTERPRET"] = "1"

import pytest
import torch
from hypothesis import settings as hypothesis_settings

from lockstep import registry
from tests.support import corpus, encoders, needs
from tests.support.commands import Commands
from tests.support.feeds import case, feed_of, prepare  # noqa: F401

hypothesis_settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
hypothesis_settings.load_profile("seeded")
gc.set_threshold(20_000, 10, 100)  # see support/startup/sitecustomize.py
torch.set_num_threads(1)  # as in the commands; threads that compete with other tests for a core mostly spin

pytest.register_assert_rewrite("tests.support.contract")

ADDONS = Path(__file__).with_name("addons")

# The longest files start first, so that the workers end together.
LONGEST = ["test_contract.py", "test_elastic.py", "test_slurm.py", "test_public_data.py"]
LONGEST += ["test_template_alone.py", "test_manual.py"]
LONGEST += ["test_simulated_gpu.py", "test_faults.py", "test_resume.py", "test_launchers.py", "test_runs.py"]
LONGEST += ["test_graphs.py", "test_package.py", "test_onnx.py", "test_doctor.py", "test_encoders.py", "test_sweeps.py"]


def pytest_addoption(parser):
    summary = "also run the tests that download or need root, and fail a test that would be skipped"
    parser.addoption("--everything", action="store_true", help=summary)


def pytest_configure(config):
    config.addinivalue_line("markers", "addon(*names): needs these add-ons, and is left out without one of them")
    for name, meaning in needs.MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")


def pytest_ignore_collect(collection_path):
    if collection_path.parent == ADDONS and collection_path.name not in registry.addons():
        return True
    return None


def has_its_addons(item):
    return all(name in registry.addons() for marker in item.iter_markers("addon") for name in marker.args)


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not has_its_addons(item)])
    items[:] = filter(has_its_addons, items)
    items.sort(key=lambda item: LONGEST.index(item.path.name) if item.path.name in LONGEST else len(LONGEST))
    for item in items:
        for need in sorted({marker.name for marker in item.iter_markers()} & needs.MARKERS.keys()):
            if need in needs.ONLY_WHEN_ASKED and not config.getoption("everything"):
                item.add_marker(pytest.mark.skip(reason=f"{needs.MARKERS[need]}: give --everything"))
            elif reason := needs.missing(need):
                item.add_marker(pytest.mark.skip(reason=reason))


def pytest_collection_finish():
    gc.freeze()  # or each full collection searches all that was imported


def pytest_sessionfinish():
    gc.unfreeze()


def fail_if_skipped(report, config):
    if report.skipped and config.getoption("everything") and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"--everything skips nothing. {report.longrepr[-1]}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return fail_if_skipped((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return fail_if_skipped((yield), collector.config)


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
        RENDER_CHARTS=1,
    )


@pytest.fixture
def restored_messages():
    """`lockstep.train` sends messages to the terminal. Other tests expect them in `caplog`."""
    yield
    logger = logging.getLogger("lockstep")
    logger.handlers, logger.propagate = [], True
    logger.setLevel(logging.NOTSET)
