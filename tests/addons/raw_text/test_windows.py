"""The groups in which windows are padded for the kinds that score pairs."""

import numpy as np

from lockstep.addons.raw_text.windows import groups_of


def test_a_long_window_pads_no_short_one_and_a_group_keeps_to_the_limit():
    sizes = np.array([3, 0, 500, *[4] * 200, 20, 30, 500, 1])
    groups = list(groups_of(sizes, small=8, pairs_at_once=2000))
    assert [group.items.shape for group in groups] == [(125, 4), (77, 4), (2, 30), (1, 500), (1, 500)]
    assert sorted(np.concatenate([group.items[group.is_real] for group in groups])) == list(range(sizes.sum()))
    assert all((group.is_real.sum(1) == sizes[group.windows]).all() for group in groups)
