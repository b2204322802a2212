"""A teacher's logits are computed once, and are part of the loss on any layout."""

from dataclasses import replace

import pytest
import torch
from torch.distributions import Bernoulli, Categorical, kl_divergence
from torch.nn.functional import cross_entropy, kl_div

import lockstep as package
from lockstep.addons.distil.feature import Distillation
from lockstep.addons.distil.losses import distillation_losses_of
from lockstep.errors import InputError
from lockstep.mixing import Draw
from lockstep.storage.saved_model import load_network
from lockstep.tasks.batch import Batch
from tests.support import corpus, encoders

RUN = ("checkpoint.select=last", "mixing=round_robin", "model.dropout=0.1", "trainer.precision=64-true")
TAUGHT = corpus.present("colour", "colours", "amount", "places")


def unlabelled(home, *names):
    return [f"tasks.{name}.unlabelled={home / f'{name}.val.jsonl'}" for name in names]


def test_the_loss_mixes_the_labels_with_the_teachers_softened_logits(lockstep, home, trained):
    keys = (
        "tasks.colour.teacher_weight=0.75",
        "tasks.colour.labels=[red,green,blue]",
        "tasks.colour.class_weights=null",
    )
    job = lockstep.job(lockstep.tasks("colour"), f"teacher={trained.dir}", *unlabelled(home, "colour"), *keys)
    feed, teacher = job.splits["train"]["colour"], load_network(trained.dir)
    whole = feed.load(Draw("colour", len(feed), 0, len(feed)))
    assert len(feed) == whole.weight["colour"] == corpus.TRAIN_ROWS + corpus.VAL_ROWS
    batch = whole.collate([0, 20, 1])
    logits, wanted = torch.randn(3, 3), teacher("colour", batch).flip(1)
    soft = 4 * kl_div((logits / 2).log_softmax(1), (wanted / 2).softmax(1), reduction="sum")
    hard = cross_entropy(logits[[0, 2]], torch.tensor([0, 1]), reduction="sum")
    assert torch.isclose(Distillation().task_loss(feed.task, logits, batch), 0.75 * soft + 0.25 * hard, atol=1e-5)

    untaught, more = replace(batch.examples[0], soft_targets=None), torch.randn(1, 3)
    with_it = Distillation().task_loss(feed.task, torch.cat([more, logits]), Batch([untaught, *batch.examples]))
    assert torch.isclose(with_it, 0.75 * soft + 0.25 * hard + cross_entropy(more, torch.tensor([0])), atol=1e-5)


def test_what_a_teacher_has_seen_and_its_unlabelled_rows_count_as_seen(lockstep, home, trained, tmp_path):
    fresh = [{"text": f"lima {colour} oslo", "label": colour} for colour in corpus.COLOURS]
    val = [corpus.rows("colour", "train")[0], {"text": "paris paris", "label": "red"}, {"text": "lima", "label": "red"}]
    files = {"train": fresh, "val": val, "unlabelled": val[2:]}
    keys = [f"tasks.colour.{key}={corpus.write_rows(tmp_path / f'{key}.jsonl', rows)}" for key, rows in files.items()]
    job = lockstep.job(lockstep.tasks("colour"), f"teacher={trained.dir}", *keys)
    assert job.splits["val"]["colour"].shared == {0, 2}


@pytest.mark.addon("multilabel")
@pytest.mark.parametrize("name", corpus.present("colour", "colours", "places"))
def test_the_temperature_softens_both_models(lockstep, trained, name):
    job = lockstep.job(lockstep.tasks(name), f"teacher={trained.dir}", f"tasks.{name}.teacher_temperature=3")
    logits, teacher = torch.randn(2, 5, 3, generator=torch.Generator().manual_seed(0))
    if name == "colours":
        own, wanted = (Bernoulli(logits=each / 3) for each in (logits, teacher))
    else:
        own, wanted = (Categorical(logits=each / 3) for each in (logits, teacher))
    losses = distillation_losses_of(job.network.tasks[name])(logits, teacher, None)
    assert torch.allclose(losses, 9 * kl_divergence(wanted, own).reshape(5, -1).sum(1), atol=1e-5)


def test_the_teacher_runs_once(lockstep, home, trained, tmp_path):
    options = (lockstep.tasks(*TAUGHT, "cloze"), *RUN, "trainer.max_steps=5", f"teacher={trained.dir}")
    options += (*unlabelled(home, *TAUGHT), f"data.cache_dir={tmp_path}")
    alone = lockstep.train(*options)
    split = lockstep.train(*options, "trainer.devices=2", "data.micro_batch_tokens=16", "data.num_workers=1")
    assert (alone.output.count("Running the teacher"), split.output.count("Running the teacher")) == (
        2 * len(TAUGHT),
        0,
    )
    assert "cloze has no teacher: the kind mlm cannot be distilled" in alone.output


@pytest.mark.addon("predict")
def test_a_student_with_another_tokenizer_learns_what_only_the_teacher_knows(lockstep, home, trained, tmp_path):
    wrong = [row | {"label": corpus.COLOURS[(i + 1) % 3]} for i, row in enumerate(corpus.rows("colour", "train"))]
    own = [f"tasks.colour.{key}" for key in (f"teacher={trained.dir}", "teacher_weight=1")]
    run = lockstep.train(
        lockstep.tasks("colour", "places"),
        f"model.encoder={encoders.build('roberta', tmp_path / 'roberta')}",
        f"tasks.colour.train={corpus.write_rows(tmp_path / 'wrong.jsonl', wrong)}",
        f"tasks.places.teacher={trained.dir}",
        *own,
        *unlabelled(home, "colour"),
        *(
            "trainer.max_steps=200",
            "optim.lr=5e-3",
            "optim.head_lr_factor=3",
            "model.dropout=0",
            "checkpoint.select=last",
        ),
    )
    texts = [row["text"] for row in corpus.rows("colour", "val")]
    student, teacher = (
        [each["prediction"] for each in package.load(r.dir).predict("colour", texts)] for r in (run, trained)
    )
    assert sum(one == other for one, other in zip(student, teacher, strict=True)) >= 21


@pytest.mark.parametrize(
    ("task", "overrides", "message"),
    [
        ("colour", ["tasks.colour.unlabelled=a.txt"], "unlabelled: there is no `teacher`"),
        ("colour", ["tasks.colour.unlabelled.hub=texts"], "unlabelled: there is no `teacher`"),
        ("colour", ["tasks.colour.teacher_temperature=4"], "teacher_temperature: there is no `teacher`"),
        ("amount", ["teacher={}", "tasks.amount.teacher_temperature=4"], "teacher_temperature: .*regression"),
        ("colour", ["teacher=nowhere"], "teacher: .*holds no saved model"),
        ("colour", ["tasks.colour.teacher={}", "tasks.colour.labels=[red,green,blue,pink]"], "lacks the label 'pink'"),
        ("flow", ["tasks.flow.teacher={}"], "a stream has no cache"),
        ("cloze", ["teacher={}"], "it teaches no task"),
    ],
)
def test_what_cannot_work_is_refused(lockstep, trained, task, overrides, message):
    with pytest.raises(InputError, match=message):
        lockstep.job(lockstep.tasks(task), *(each.format(trained.dir) for each in overrides))
