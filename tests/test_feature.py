"""A user's own feature, in one file: its loss term, its saved state, and its part in a run's identity."""

import json

import torch

import lockstep as package
from tests.support import corpus
from tests.support.commands import EXACT, gap
from tests.support.plugins import PROBE
from tests.support.reference import mean_loss, plain_loop


class SmallLogits(package.Feature):
    def __init__(self, weight):
        self.weight, self.examples = weight, 0

    def loss(self, forward):
        self.examples += forward.examples
        return self.weight * sum(logits.square().sum() for logits in forward.logits.values())

    def state_dict(self):
        return {"examples": self.examples}

    def load_state_dict(self, state):
        self.examples = state["examples"]

    def finish(self, run):
        run.scorer.ranks.on_rank_zero(lambda: (run.dir / "seen.json").write_text(json.dumps(self.examples)))


def options(lockstep, weight=0.5):
    feature = ("features.small._target_=tests.test_feature.SmallLogits", f"features.small.weight={weight}")
    return (*EXACT, *feature, lockstep.tasks("colour"), "trainer.max_steps=6", PROBE)


def test_its_loss_term_is_a_mean_over_the_global_batch_on_any_layout(lockstep):
    job = lockstep.job(*options(lockstep))

    def step_loss(models, draw):
        examples = job.splits["train"]["colour"].load(draw).collate(range(draw.stop - draw.start)).examples
        logits = torch.cat([models["colour"](input_ids=torch.tensor([each.ids])).logits for each in examples])
        penalty = 0.5 * logits.square().sum(1).mean()
        return mean_loss(models["colour"], job.network.tasks["colour"], examples) + penalty, 1.0

    expected = plain_loop(job, lockstep.settings(*options(lockstep)), step_loss=step_loss)
    split = lockstep.train(*options(lockstep), "trainer.devices=2", "data.micro_batch_size=2")
    assert gap(split.weights, expected) < 1e-9


def test_its_state_is_resumed_and_its_arguments_may_not_change(lockstep):
    stopped = lockstep.train(*options(lockstep), PROBE="SIGTERM 2 0", ok=False)
    refused = lockstep.train(*options(lockstep, weight=0.1), run_dir=stopped.dir, ok=False)
    assert "features.small.weight (0.5 against 0.1)" in refused.output
    assert "Resuming after step 3" in lockstep.train(*options(lockstep), run_dir=stopped.dir).output
    assert json.loads((stopped.dir / "seen.json").read_text()) == 2 * corpus.TRAIN_ROWS
