"""An old row's text may have a label that its file never had."""

import numpy as np
import pytest
import torch

from lockstep import MultiTaskModule
from lockstep.addons.update.unmarked import loss_with_unmarked_labels
from lockstep.distributed.ranks import Ranks
from lockstep.tasks.batch import Batch
from tests.addons.update.test_rehearsal import epoch, saved, update
from tests.support import corpus

pytestmark = pytest.mark.filterwarnings("ignore")

KINDS = [
    "tagging",
    *(pytest.param(kind, marks=pytest.mark.addon(kind)) for kind in ("multilabel", "spans", "relations")),
]
WORDS = {"A": "red", "B": "cat", "C": "oslo"}


def row(kind, first_word, names):
    """Each text has all of `WORDS`, and marks only those of these `names`."""
    words = [first_word, *WORDS.values()]
    text = " ".join(words)
    spans = {name: [text.index(word), text.index(word) + len(word), name] for name, word in WORDS.items()}
    if kind == "tagging":
        return {"text": words, "label": ["O", *(f"B-{name}" if name in names else "O" for name in WORDS)]}
    if kind == "relations":
        entities = [
            {"id": n, "start_offset": start, "end_offset": end, "label": "X"} for start, end, n in spans.values()
        ]
        links = [{"from_id": n, "to_id": {"A": "B", "B": "C", "C": "A"}[n], "type": n} for n in names]
        return {"text": text, "entities": entities, "relations": links}
    return {"text": text, "label": list(names) if kind == "multilabel" else [spans[name] for name in names]}


def task(kind, first_words, names, **keys):
    return {"t": {"kind": kind, "train": [row(kind, word, names) for word in first_words], **keys}}


@pytest.mark.parametrize("kind", KINDS)
def test_old_rows_do_not_deny_a_new_label(home, tmp_path, kind):
    old = saved(home, tmp_path / "old", task(kind, ["the", "see"], "AB"))
    data = update(home, old, task(kind, ["the"], "ABC"))
    own, rehearsed = (each["t"] for each in sorted(epoch(data), key=lambda each: len(each["t"].unmarked_labels)))
    assert not own.unmarked_labels and [label[-1] for label in rehearsed.unmarked_labels] == ["C"]

    # Logits that have learnt the new row by heart, and so find all three labels in the old row too.
    t, logits = data.tasks["t"], MultiTaskModule(data)("t", Batch([own])).detach().double().requires_grad_()
    optimizer = torch.optim.Adam([logits], lr=0.3)
    for _ in range(60):
        optimizer.zero_grad()
        t.loss(logits, Batch([own])).backward()
        optimizer.step()
    batch, both = Batch([rehearsed, own]), torch.cat([logits, logits]).detach()
    assert t.loss(both, batch) > 2
    assert 0 <= loss_with_unmarked_labels(t, both, batch, 0.0) < 0.1
    assert loss_with_unmarked_labels(t, both, batch, 1.0) == t.loss(both, batch)
    assert (
        loss_with_unmarked_labels(t, 0 * both[: len(logits)], Batch([rehearsed]), 0.0) > 1
    )  # the old labels still count


def test_each_earlier_file_has_its_own_unmarked_labels(home, tmp_path):
    first = saved(home, tmp_path / "first", task("tagging", ["the"], "A"))
    MultiTaskModule(update(home, first, task("tagging", ["see"], "B"))).save(tmp_path / "second")
    data = update(home, tmp_path / "second", task("tagging", ["near"], "C"))
    unmarked = [sorted(part.unmarked_labels) for part in data.splits["train"]["t"].parts]
    assert unmarked == [[], ["B-A", "B-C"], ["B-B", "B-C"]]


@pytest.mark.addon("multilabel")
def test_an_earlier_validation_set_does_not_raise_a_new_labels_threshold(home, tmp_path, monkeypatch):
    from lockstep.addons.confidence.calibrators import ThresholdTuning
    from lockstep.addons.confidence.fitting import fit_calibrations
    from lockstep.scoring import Scorer

    val = [row("multilabel", f"{one} {other}", "AB") for one in corpus.FILLER for other in corpus.FILLER[:5]]
    old = saved(home, tmp_path / "old", task("multilabel", ["the"], "AB", val=val))
    data, given = update(home, old, task("multilabel", ["see"], "ABC"), num_workers=0), []
    monkeypatch.setattr(ThresholdTuning, "update", lambda _, logits, targets: given.append(logits))
    scorer = Scorer(MultiTaskModule(data).network.eval(), data.loading, Ranks())
    fit_calibrations(scorer, {}, data.splits["val"], {}, (), 0, tmp_path)
    assert (torch.cat(given) > -np.inf).sum(0).tolist() == [len(val), len(val), 0]
