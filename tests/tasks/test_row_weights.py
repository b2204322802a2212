"""The task keys `weight` and `label_smoothing`, against plain torch."""

import pytest
import torch
from torch.nn import functional

from lockstep.errors import InputError
from lockstep.mixing import Draw
from lockstep.tasks.batch import Batch
from tests.support import corpus

WEIGHTS = [2, 0, 0.5, 1, 3, 1]


def job_on(lockstep, path, name, rows, *overrides):
    train = f"tasks.{name}.train={corpus.write_rows(path, rows)}"
    job = lockstep.job(lockstep.tasks(name), train, "model.dropout=0", *overrides)
    job.network.double()
    return job


def whole_batch(job, name):
    feed = job.splits["train"][name]
    return feed.load(Draw(name, len(feed), 0, len(feed)))


def loss_in_parts(job, name):
    whole, task = whole_batch(job, name), job.network.tasks[name]
    parts = [whole.collate(part) for part in (range(2), range(2, len(whole.ids)))]
    count = sum(part.weight for part in parts)
    assert whole.weight[name] == (None if task.spec.streaming else pytest.approx(count))  # a stream's ranks add theirs
    return sum(task.loss(job.network(name, part), part) for part in parts).item() / count


def plain_loss_and_count(task, logits, example, smoothing):
    target = torch.tensor(example.target, dtype=torch.float64)
    if task.spec.kind == "regression":
        return functional.mse_loss(logits[:, 0], (target - task.survey.means[0]) / task.survey.stds[0]), 1
    if task.spec.kind == "multilabel":
        marks = [1 - smoothing / 2 if label in example.target else smoothing / 2 for label in range(3)]
        target = torch.tensor(marks, dtype=torch.float64)
        return functional.binary_cross_entropy_with_logits(logits[0], target, reduction="sum"), 1
    if task.spec.kind == "qa":
        pairs = list(zip(logits.split(Batch([example]).picks_per_window), target.view(-1, 2).long(), strict=True))
        return sum(functional.cross_entropy(w.T, t, label_smoothing=smoothing) for w, t in pairs), len(pairs)
    weights = torch.ones(logits.shape[1]).double() if task.spec.kind == "mlm" else torch.tensor(task.weights)
    loss = functional.cross_entropy(logits, target.long(), weights, reduction="sum", label_smoothing=smoothing)
    return loss, weights[target.long()].sum()


@pytest.mark.parametrize("name", corpus.TASKS)
def test_the_loss_is_the_weighted_sum_over_the_weighted_count(lockstep, tmp_path, name):
    rows = [row | {"w": weight} for row, weight in zip(corpus.rows(name, "train"), WEIGHTS, strict=False)]
    smoothing = 0.0 if name == "amount" else 0.2
    keys = f"tasks.{name}.weight=w", f"tasks.{name}.label_smoothing={smoothing}"
    job = job_on(lockstep, tmp_path / "a.jsonl", name, rows, *keys)  # its validation file has no weights
    total = count = 0
    for example, weight in zip(whole_batch(job, name).collate(range(6)).examples, WEIGHTS, strict=True):
        logits = job.network(name, Batch([example])).detach()
        loss, own = plain_loss_and_count(job.network.tasks[name], logits, example, smoothing)
        total, count = total + weight * loss, count + weight * own
    assert loss_in_parts(job, name) == pytest.approx(float(total / count), abs=1e-12)


@pytest.mark.parametrize("name", [name for name in corpus.TASKS if name != "cloze"])  # its masks differ by row
def test_weight_2_equals_a_doubled_row(lockstep, tmp_path, name):
    rows = corpus.rows(name, "train")[:6]
    marked = [row | {"w": 2 if row is rows[0] else 1} for row in rows]
    weighted = loss_in_parts(job_on(lockstep, tmp_path / "a.jsonl", name, marked, f"tasks.{name}.weight=w"), name)
    doubled = loss_in_parts(job_on(lockstep, tmp_path / "b.jsonl", name, [*rows, rows[0]]), name)
    assert weighted == pytest.approx(doubled, abs=1e-12)


@pytest.mark.parametrize(
    ("weight", "message"),
    [(-1, "line 2: .*negative"), ("inf", "line 2: .*not a finite"), (None, "line 2: .*empty"), (0, "adds up to 0")],
)
def test_a_bad_weight_is_refused_with_its_line(lockstep, tmp_path, weight, message):
    rows = [{"text": "a", "label": "red", "w": 0}, {"text": "a", "label": "blue", "w": weight}]
    with pytest.raises(InputError, match=rf"a\.jsonl.*{message}"):
        job_on(lockstep, tmp_path / "a.jsonl", "flow", rows, "tasks.flow.weight=w")


@pytest.mark.parametrize(
    ("name", "kind", "key"),
    [
        ("amount", "regression", "label_smoothing"),
        ("pair", "tests.support.plugins.MeanLoss", "label_smoothing"),
        ("pair", "tests.support.plugins.MeanLoss", "weight"),
    ],
)
def test_a_kind_refuses_a_key_that_its_loss_would_ignore(lockstep, name, kind, key):
    with pytest.raises(InputError, match=rf"tasks\.{name}\.{key}: the kind {kind} does not apply it"):
        lockstep.job(lockstep.tasks(name), f"tasks.{name}.kind={kind}", f"tasks.{name}.{key}=0.1")
