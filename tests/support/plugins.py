"""What users might write: kinds, policies and callbacks, some of them faulty on purpose."""

import os
import resource
import signal
import time
from dataclasses import replace
from pathlib import Path

import torch
from lightning.pytorch import Callback
from torchmetrics.classification import BinaryAUROC, BinaryAveragePrecision

from lockstep.doc import Doc
from lockstep.readers.labels import ValueReader
from lockstep.tasks.classification import Classification
from lockstep.tasks.sequence import SequenceTask

PROBE = "callbacks.probe._target_=tests.support.plugins.Probe"


class MeanLoss(Classification):
    def loss(self, logits, batch):
        return super().loss(logits, batch) / len(logits)


class Waiting(Classification):
    def loss(self, logits, batch):
        return super().loss(logits, batch) * bool(logits.isfinite().all())


class OnTheHost(Classification):
    def loss(self, logits, batch):
        return super().loss(logits + torch.zeros(logits.shape), batch)


class WrongInHalfValidation(Classification):
    def loss(self, logits, batch):
        in_half = not logits.requires_grad and torch.equal(logits, logits.bfloat16().to(logits.dtype))
        return super().loss(logits, batch) * (1 + in_half)


class Ranked(Classification):
    def metrics(self):
        return {"accuracy": BinaryAUROC(), "precision": BinaryAveragePrecision()}

    def metric_inputs(self, logits, batch):
        return logits.softmax(-1)[:, 1], batch.tensor(batch.target, torch.long)


class Troubled(Classification):
    """Does what TROUBLE says, from the third pass on."""

    def augment(self, example, key):
        if key[0] != "evaluation" and key[2] >= 2:
            if os.environ.get("TROUBLE") == "hang" and os.environ["RANK"] == "1":
                time.sleep(3600)
            if os.environ.get("TROUBLE") == "nan" and example.doc.meta.line == 5:
                return replace(example, doc=replace(example.doc, extras={"nan": True}))
        return example

    def encode(self, docs):
        if os.environ.get("TROUBLE") == "slow start":
            time.sleep(2)
        return super().encode(docs)

    def loss(self, logits, batch):
        return super().loss(logits, batch) * (torch.nan if any(e.doc.extras for e in batch.examples) else 1)


class Median(SequenceTask):
    """A kind that knows nothing of windows."""

    reader = ValueReader
    outputs = 1

    def target(self, doc):
        return doc.values, 1.0

    def loss(self, logits, batch):
        assert len(logits) == len(batch.examples)
        return (logits[:, 0] - batch.tensor(batch.target, logits.dtype)).abs().sum()

    def decode(self, logits, batch):
        return [Doc(values=values) for values in logits.tolist()]


class AgainstTheMean(Classification):
    """A loss over the whole batch, which reads more of it than the ranks exchange unasked."""

    loss_over = "batch"

    def loss(self, logits, batch):
        assert batch.target.tolist() == [each.target[0] for each in batch.examples]
        return super().loss(logits - logits.mean(0) * batch.tensor(1 / batch.lengths[:, None], logits.dtype), batch)


def first_then_rest(sizes, step, steps, until=0.5):
    first, *rest = sorted(sizes)
    return {first: 1} if step < until * steps else dict.fromkeys(rest, 1)


class Probe(Callback):
    """Checks dropout's mode at every batch. Acts on PROBE="action step rank", in the middle of that step."""

    def __init__(self):
        self.action, step, rank = os.environ.get("PROBE", "none -1 0").split()
        self.at = int(step), int(rank)
        self.steps_seen = 0

    def state_dict(self):
        return {"steps_seen": self.steps_seen}

    def load_state_dict(self, state):
        self.steps_seen = state["steps_seen"]

    def on_train_start(self, trainer, module):
        self.first_step = trainer.global_step

    def on_train_batch_end(self, trainer, *_):
        """After a whole step, every rank has begun to defer signals."""
        done = trainer.global_step - self.first_step
        if self.action in ("mark", "mark-and-linger") and trainer.is_global_zero and done == 1:
            Path(trainer.default_root_dir, f"began-{self.first_step}").write_text(os.environ["SLURM_CPUS_PER_TASK"])
        # A signal should meet a busy step. If it is late, a short run waits for it, in each try before the third.
        if self.action == "mark-and-linger" and done > 30 and int(os.environ.get("SLURM_RESTART_COUNT", 0)) < 2:
            time.sleep(1)

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        assert all(part.training for part in module.network.modules())
        assert trainer.global_step == batch.step == self.steps_seen
        self.steps_seen += 1

    def on_validation_batch_end(self, trainer, module, *_):
        assert not any(part.training for part in module.network.modules())
        if self.action == "term-in-validation" and (trainer.global_step, trainer.global_rank) == self.at:
            os.kill(os.getpid(), signal.SIGTERM)

    def on_fit_end(self, trainer, module):
        if self.action.startswith("late-") and (trainer.global_step, trainer.global_rank) == self.at:
            os.kill(os.getpid(), signal.Signals[self.action.removeprefix("late-")])

    def on_before_backward(self, trainer, module, loss):
        if (trainer.global_step, trainer.global_rank) != self.at:
            return
        if self.action == "should-stop":
            trainer.should_stop = True
        if self.action == "raise":
            raise ZeroDivisionError("planted")
        if self.action == "kill-all":
            os.killpg(0, signal.SIGKILL)
        if self.action == "term-all":
            os.killpg(0, signal.SIGTERM)
        if self.action == "full-disk":  # writes past this size fail, as they do on a full disk
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        if self.action == "pause":
            Path(trainer.default_root_dir, "paused").touch()
            while Path(trainer.default_root_dir, "paused").exists():
                time.sleep(0.05)
        if self.action.startswith("SIG"):
            os.kill(os.getpid(), signal.Signals[self.action])
