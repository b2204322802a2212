"""The plan and the split, as pure functions."""

import math
from collections import Counter, defaultdict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lockstep.errors import InputError
from lockstep.mixing import Annealed, MixedLoader, Plan, Proportional, RoundRobin, Temperature, Uniform
from lockstep.mixing.steps import Split
from lockstep.row_mask import RowMask

sizes = st.dictionaries(st.sampled_from("abcde"), st.integers(1, 60), min_size=1)
seeds = st.integers(-(2**70), 2**70)
policies = st.sampled_from([Proportional(), Temperature(), Uniform(), Annealed(), RoundRobin()])


def described(plan, steps):
    return [(plan[step].task, plan[step].ids.tolist()) for step in steps]


@given(sizes, st.integers(1, 20), seeds, policies)
def test_a_step_depends_on_nothing_that_was_asked_before(rows, batch_size, seed, policy):
    forwards = Plan(rows, batch_size, seed=seed, policy=policy, steps=60)
    backwards = Plan(dict(reversed(rows.items())), batch_size, seed=seed, policy=policy, steps=60)
    assert described(forwards, range(60)) == described(backwards, range(59, -1, -1))[::-1]


@given(sizes, st.integers(1, 20), seeds, policies)
def test_each_pass_uses_every_example_once_in_a_new_order(rows, batch_size, seed, policy):
    passes = defaultdict(lambda: defaultdict(list))
    for draw in Plan(rows, batch_size, seed=seed, policy=policy, steps=150):
        assert len(draw.ids) == batch_size or draw.stop == rows[draw.task]
        passes[draw.task][draw.pass_index] += draw.ids.tolist()
    for task, orders in passes.items():
        *whole, last = orders.values()
        assert all(sorted(order) == list(range(rows[task])) for order in whole)
        assert len(set(last)) == len(last)
        assert rows[task] < 15 or len(set(map(tuple, whole))) == len(whole)


@given(st.lists(st.integers(0, 1000), min_size=1, max_size=6).filter(any), seeds, st.integers(1, 20_000))
def test_each_task_gets_its_share(weights, seed, steps):
    probs = {f"t{i}": weight for i, weight in enumerate(weights)}
    counts = Plan(dict.fromkeys(probs, 9), 2, probs=probs, seed=seed, steps=steps).counts(steps)
    for task, weight in probs.items():
        assert abs(counts[task] - steps * weight / sum(weights)) <= (16 if weight else 0)


@pytest.mark.parametrize("seed", range(5))
def test_a_task_at_one_in_a_thousand_is_not_rounded_away(seed):
    plan = Plan({"rare": 5, "common": 5000}, 8, probs={"rare": 0.001}, seed=seed, steps=1_000_001)
    assert abs(plan.counts(10_000)["rare"] - 10) <= 3
    assert abs(plan.counts(1_000_000)["rare"] - 1000) <= 5


@pytest.mark.parametrize(
    ("policy", "probs", "shares"),
    [
        (Proportional(), {}, [1 / 14, 4 / 14, 9 / 14]),
        (Temperature(), {}, [1 / 6, 2 / 6, 3 / 6]),
        (Uniform(), {}, [1 / 3] * 3),
        (Temperature(), {"a": 0.5}, [0.5, 0.2, 0.3]),
        (Uniform(), {"a": 2, "b": 1, "c": 1}, [0.5, 0.25, 0.25]),
    ],
)
def test_policies_divide_what_probs_leave(policy, probs, shares):
    plan = Plan({"a": 100, "b": 400, "c": 900}, 8, policy=policy, probs=probs, steps=6400)
    assert [count / 6400 for count in plan.counts(6400).values()] == pytest.approx(shares, abs=1e-3)


def test_round_robin_takes_turns_and_annealing_moves_towards_uniform():
    rows = {"b": 900, "a": 100}
    assert "".join(draw.task for draw in Plan(rows, 8, policy=RoundRobin(), steps=6)) == "ababab"
    tasks = [draw.task for draw in Plan(rows, 8, policy=Annealed(1, 0), steps=6400)]
    assert Counter(tasks[:320])["a"] / 320 == pytest.approx(0.1, abs=0.03)
    assert Counter(tasks[-320:])["a"] / 320 == pytest.approx(0.49, abs=0.03)


def test_the_seed_changes_the_order():
    plans = [Plan({"a": 50, "b": 50}, 5, seed=seed) for seed in (0, 1)]
    assert [draw.task for draw in plans[0]] != [draw.task for draw in plans[1]]


def test_an_epoch_rounds_each_task_up_and_leaves_out_tasks_at_zero():
    assert len(Plan({"a": 10, "b": 17, "c": 99}, 8, probs={"c": 0})) == 2 + 3


@pytest.mark.parametrize(
    "probs", [{"a": -0.1}, {"a": 0.7, "b": 0.7}, {"a": 0, "b": 0, "c": 0}, {"d": 1}, {"a": math.nan}]
)
def test_impossible_probabilities_are_refused(probs):
    with pytest.raises(InputError, match="prob"):
        Plan(dict.fromkeys("abc", 5), 2, probs=probs)


@given(
    st.lists(st.integers(1, 512), min_size=1, max_size=70),
    st.integers(1, 9) | st.sampled_from([64, 1024]),
    st.none() | st.integers(1, 9),
)
def test_the_split_deals_every_example_once(costs, ranks, micro):
    shares = [Split(rank, ranks, micro).own_pieces(costs)[rank] for rank in range(ranks)]
    assert sorted(position for share in shares for position in share) == list(range(len(costs)))
    assert not micro or max(map(len, shares)) <= micro * math.ceil(len(costs) / (ranks * micro))
    loads = [sum(costs[position] for position in share) for share in shares]
    assert micro or max(loads) - min(loads) <= max(costs)


@given(st.integers(1, 30), st.integers(1, 5), st.none() | st.integers(1, 5))
def test_all_ranks_get_as_many_micro_batches_and_their_scales_give_the_mean(rows, ranks, micro):
    options = {"batch_size": 30, "ranks": ranks, "micro_batch_size": micro}
    shares = [[each for each, *_ in MixedLoader({"a": range(rows)}, rank=rank, **options)] for rank in range(ranks)]
    assert len({len(share) for share in shares}) == 1
    batches = [each for share in shares for each in share]
    assert max(len(each.data) for each in batches) <= (micro or rows)
    mean = sum(float(each.data.sum()) * each.scale for each in batches) / len(batches)
    assert mean == pytest.approx((rows - 1) / 2)


def test_a_large_batch_reaches_all_of_1024_ranks():
    ids = Plan({"a": 5000}, 1500)[0].ids
    parts = [Split(rank, 1024).own_pieces([1] * 1500)[rank] for rank in range(1024)]
    assert all(parts)
    assert sorted(ids[position] for part in parts for position in part) == sorted(ids)


def test_the_split_is_by_tokens_and_not_by_rows():
    assert [Split(rank, 2).own_pieces([30, 10, 10, 10]) for rank in (0, 1)] == [{0: [0]}, {1: [1, 2, 3]}]


@pytest.mark.addon("migrations")
@given(st.integers(2, 300), st.integers(1, 299), seeds)
def test_the_holdout_of_a_migrated_run_has_exactly_its_size(rows, held, seed):
    from lockstep.addons.migrations.manifests import _holdout_of_release_2

    held = min(held, rows - 1)
    assert RowMask(_holdout_of_release_2(rows, held / rows, seed)).mask().sum() == held
