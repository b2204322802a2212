"""The command `compare`."""

import json

import pytest

from lockstep.addons.compare.comparison import summarise


def test_compare_gives_each_side_its_budget_and_reuses_runs(lockstep, tmp_path):
    options = (*lockstep.defaults, lockstep.tasks("amount", "pair"), "tasks.pair.prob=0.75", "tasks.amount.metric=mse")
    lockstep.run("compare", *options, "trainer.max_steps=24", "seeds=[3]", run_dir=tmp_path)
    output = lockstep.run(
        "compare", *options, "trainer.max_steps=24", "seeds=[3,4]", "then_alone=true", run_dir=tmp_path, RENDER_CHARTS=1
    ).output
    assert (output.count("Reusing"), output.count("Training")) == (3, 7)
    runs = {
        (r["task"], r["side"], r["seed"]): r for r in json.loads((tmp_path / "comparison.json").read_text())["runs"]
    }
    mixed, alone, after = (runs["amount", side, 4] for side in ("mixed", "alone", "mixed, then alone"))
    assert mixed["own_steps"] == alone["own_steps"] == alone["all_steps"] == after["own_steps"] / 2
    assert (mixed["all_steps"], after["all_steps"]) == (24, 24 + alone["all_steps"])
    assert (
        alone["score"] == json.loads((tmp_path / "amount-alone-seed4/metrics.json").read_text())["val"]["amount"]["mse"]
    )
    (entry,) = (each for each in summarise(list(runs.values())) if (each["task"], each["side"]) == ("amount", "mixed"))
    assert entry["gains"][1] == alone["score"] - mixed["score"]  # a lower error is a gain
    assert (tmp_path / "comparison.png").read_bytes().startswith(b"\x89PNG") and "steps on task" in output


def test_compare_shows_each_runs_progress_on_a_terminal(lockstep, tmp_path):
    options = (*lockstep.defaults, lockstep.tasks("amount", "pair"), "trainer.max_steps=8", "seeds=1")
    output = lockstep.run("compare", *options, run_dir=tmp_path, TTY_COMPATIBLE=1, TERM="xterm").output
    assert "0/8" in output and "Scores of the saved model" not in output


@pytest.mark.parametrize(
    ("gains", "verdict"),
    [
        ([4, 5, 6], "helps"),
        ([-4, -5, -6], "hurts"),
        ([1, 2, 9], "within noise"),
        ([1.5, 2.5, 3.5], "helps"),
        ([1.4, 2.4, 3.4], "within noise"),
    ],
)
def test_a_verdict_needs_a_gain_beyond_the_spread(gains, verdict):
    base = {"task": "t", "metric": "f1", "higher_is_better": True, "own_steps": 1, "all_steps": 1}
    runs = [base | {"side": "alone", "seed": seed, "score": 50} for seed in range(3)]
    runs += [base | {"side": "mixed", "seed": seed, "score": 50 + gain} for seed, gain in enumerate(gains)]
    assert summarise(runs)[1]["verdict"] == verdict
