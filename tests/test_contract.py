"""Every kind and add-on keeps the promise on every layout. Add-ons bring cases in `addons/<name>/contract.py`."""

import importlib
import json
from dataclasses import replace
from pathlib import Path

import pytest

from lockstep import registry, training
from lockstep.tasks.base import examples_of
from tests.support import corpus, joint
from tests.support.contract import IN_FLOAT64, LAYOUTS, Case, Contract, case, check_promise, parameters
from tests.support.operators import assert_no_loop_over_rows
from tests.support.reference import mean_loss, one_task


def two_layers(lockstep):
    return f"model.encoder={lockstep.home / 'bert'}"


@case(steps=4 * len(corpus.TEMPLATE_TASKS), step_loss=one_task, layouts=tuple(LAYOUTS))
def kinds(lockstep, folder):
    return [lockstep.tasks(*corpus.TEMPLATE_TASKS), two_layers(lockstep)]


def added_losses(job, models, draw):
    """Runs each task on its own labelled rows of the step, and adds the mean losses."""
    total, records = 0, joint.rows(18, gaps=True)[1:]
    for name, task in job.network.tasks.items():
        pairs = [(records[i]["text"], records[i][name]) for i in draw.ids if records[i][name] is not None]
        examples = examples_of(task, [joint.labelled_doc(name, *pair) for pair in pairs])
        total += task.spec.loss_weight * mean_loss(models[name], task, examples) if examples else 0
    return total, 2


@case(step_loss=added_losses)
def joined_tasks(lockstep, folder):
    return [joint.task_file(folder, joint.rows(18, gaps=True))]


@case(steps=6, layouts=IN_FLOAT64)
def joined_stream(lockstep, folder):
    return [joint.task_file(folder, joint.rows(18, gaps=True), streaming=True, shuffle_buffer=5)]


@case(steps=9)
def windows(lockstep, folder):
    """A kind that knows nothing of windows joins a classifier, and lacks some labels."""

    def rows(name, split):
        return [row | {"size": i if i % 3 else None} for i, row in enumerate(corpus.rows(name, split)[:17])]

    names = ("colour", "pair", "flow")
    tasks = {name: corpus.write_task(folder, name, corpus.TASKS[name] | corpus.WINDOWS, rows) for name in names}
    tasks["size"] = {"kind": "tests.support.plugins.Median", "joins": "colour", "label": "size"}
    return [corpus.task_override(folder, tasks), "tasks.pair.max_length=11"]


@case(step_loss=one_task, layouts=IN_FLOAT64)
def own_heads(lockstep, folder):
    names = ("pair", "places")
    return [lockstep.tasks(*names), *(f"tasks.{name}.head._target_=tests.support.heads.Mlp" for name in names)]


@case(steps=6)
def own_loss_over_the_batch(lockstep, folder):
    return [lockstep.tasks("pair"), "tasks.pair.kind=tests.support.plugins.AgainstTheMean", "data.batch_size=8"]


@case()
def frozen_layer_and_holdouts(lockstep, folder):
    shares = [f"tasks.{name}.val=0.3" for name in ("flow", "cloze")]
    return [lockstep.tasks("flow", "cloze"), *shares, two_layers(lockstep), "model.freeze=1"]


def cases_of(addon):
    if not (Path(__file__).parent / "addons" / addon / "contract.py").exists():
        return []
    found = vars(importlib.import_module(f"tests.addons.{addon}.contract")).values()
    return [replace(each, marks=[pytest.mark.addon(addon), *each.marks]) for each in found if isinstance(each, Case)]


CASES = [kinds, joined_tasks, joined_stream, windows, own_heads, own_loss_over_the_batch, frozen_layer_and_holdouts]
CASES += [each for addon in registry.addons() for each in cases_of(addon)]


@pytest.fixture(scope="module")
def contract(request, lockstep, tmp_path_factory):
    """It trains only the cases that were selected, as with `-k windows`."""
    items = [item for item in request.session.items if item.module is request.module and hasattr(item, "callspec")]
    chosen = {item.callspec.params["case"] for item in items if not item.get_closest_marker("skip")}
    return Contract(lockstep, tmp_path_factory.mktemp("contract"), [each for each in CASES if each in chosen])


@pytest.mark.parametrize(("case", "layout"), parameters(CASES))
def test_the_layout_does_not_change_the_result(contract, case, layout):
    contract.check(case, layout)


@pytest.mark.parametrize("case", [pytest.param(each, id=each.name, marks=each.marks) for each in CASES])
def test_a_step_launches_as_many_operators_for_256_rows_as_for_8(contract, case):
    assert_no_loop_over_rows(training.build(contract.settings(case, "defaults").changed(data={"batch_size": 8})))


@pytest.mark.parametrize("case", [kinds], ids=["kinds"])
def test_three_ranks_train_and_score_each_row_once(contract, case):
    folder = contract.run(case, "3 ranks")
    audit, metrics = (json.loads((folder / name).read_text()) for name in ("audit.json", "metrics.json"))
    assert len(audit["ranks"]) == 3 and audit["steps"] == dict.fromkeys(corpus.TEMPLATE_TASKS, 4)
    for name in corpus.TEMPLATE_TASKS:
        assert sum(rank["examples"][name] for rank in audit["ranks"]) == corpus.TRAIN_ROWS + 7
        assert metrics["val"][name]["examples"] == corpus.VAL_ROWS


def test_a_kind_whose_loss_is_a_mean_fails(lockstep):
    with pytest.raises(AssertionError, match="3-ranks"):
        check_promise(lockstep, lockstep.tasks("pair"), "tasks.pair.kind=tests.support.plugins.MeanLoss")
