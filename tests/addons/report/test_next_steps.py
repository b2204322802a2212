"""What the top of the report says to do next."""

import html
import re
from types import SimpleNamespace

import pytest

from lockstep.addons.report.next_steps import next_steps

RISING = [(0.5, 1.0), (0.6, 0.8), (0.7, 0.6), (0.72, 0.55), (0.75, 0.5)]
LEVEL = [(0.5, 1.0), (0.7, 0.6), (0.75, 0.5), (0.74, 0.5), (0.75, 0.49)]
LUCKY = [(0.5, 1.0), (0.7, 0.6), (0.7, 0.7), (0.7, 0.8), (0.75, 0.9)]  # the loss shows that it overfits


@pytest.fixture
def steps_for(feed_of):
    def steps_for(*curves, score=0.75, errors=(), suspects=(), **keys):
        task = feed_of("classification", [{"text": label, "label": label} for label in "ab" * 10], **keys).task
        names = [f"val/{task.name}/accuracy", f"val/{task.name}/loss"]
        histories = [
            [{"step": 10 * at, **dict(zip(names, point, strict=True))} for at, point in enumerate(curve, 1)]
            for curve in curves
        ]
        metrics = {"val": {task.name: {"accuracy": score}} if score else {}, "test": {}}
        run = SimpleNamespace(metrics=metrics, plan=SimpleNamespace(steps=50), dir="my run")
        return {step.action: step for step in next_steps(task, run, histories, list(errors), list(suspects))}

    return steps_for


def test_it_says_to_train_longer_only_if_the_score_was_still_rising(steps_for):
    (step,) = steps_for(RISING).values()
    assert step.action == "Train longer" and "from 0.720 to 0.750" in step.reason
    assert step.command == "trainer.max_steps=100"
    assert [*steps_for(LEVEL)] == [*steps_for(LUCKY)] == [*steps_for(RISING, LUCKY)] == ["Label more"]
    assert [*steps_for(RISING, LEVEL)] == [*steps_for(RISING, metric="loss")] == ["Train longer"]
    assert "more steps may help too" in steps_for(LEVEL)["Label more"].reason
    assert "had stopped falling" in steps_for(LUCKY)["Label more"].reason
    assert "unknown" in steps_for(RISING[-1:])["Label more"].reason
    assert not steps_for(LEVEL, score=1.0) and [*steps_for([], score=None)] == ["Score it"]


def test_it_names_the_rows_to_fix(steps_for):
    rows = [{"file": "a.csv", "line": line, "probability": p} for line, p in ((7, 0.99), (3, 0.95), (9, 0.5))]
    assert "a.csv, lines 7, 3." in steps_for(LEVEL, errors=rows)["Check these rows"].reason
    assert "a.csv, lines 7, 3, 9." in steps_for(LEVEL, suspects=rows)["Fix these rows"].reason
    assert [*steps_for(LEVEL, errors=rows, suspects=rows * 2)] == ["Label more"]  # so many show a weak model


def test_a_run_that_was_cut_short_is_told_so_above_its_scores(lockstep):
    keys = ["trainer.max_steps=60", "trainer.val_check_interval=20", "optim.lr=3e-3", "optim.head_lr_factor=3"]
    run = lockstep.train(lockstep.tasks("colour"), "tasks.colour.metric=loss", *keys)
    top = html.unescape(re.sub("<[^>]+>", "", (run.dir / "report.html").read_text().split("How good is it?")[0]))
    assert "Train longer (colour). Its loss was still improving" in top and "trainer.max_steps=120" in top
