"""The three recipes do what their papers say, and together they keep the promise."""

import copy
import itertools
import pickle

import pytest
import torch

import lockstep as package
from lockstep.distributed.ranks import Ranks
from lockstep.errors import InputError
from lockstep.step.loss import StepLoss
from lockstep.storage.checkpoints import LAST, load_checkpoint
from lockstep.storage.saved_model import load_network
from lockstep.tasks.batch import Batch, Example
from lockstep.tasks.classification import Classification
from lockstep.tasks.tagging import UNSEEN
from recipes.layer_decay import LayerDecay
from recipes.r_drop import RDrop
from tests.support.commands import gap
from tests.support.plugins import PROBE

CRF = ("tasks.places.kind=recipes.crf.Crf", "tasks.places.class_weights=null")
R_DROP = "features.r_drop._target_=recipes.r_drop.RDrop"
DECAY = "features.decay._target_=recipes.layer_decay.LayerDecay"
TRANSITIONS = "heads.for_places.model.learnt_transitions"


def all_three(lockstep):
    """Some of the sentences fill several windows, and are over the budget of one pass."""
    steps = ("mixing=round_robin", "trainer.max_steps=9", "checkpoint.select=last", "data.micro_batch_tokens=30")
    return (lockstep.tasks("colour", "amount", "places"), *CRF, R_DROP, DECAY, *steps, PROBE)


@pytest.fixture(scope="module")
def one_rank(lockstep):
    return lockstep.train(*all_three(lockstep), "exact=3", OMP_NUM_THREADS=3)


def test_three_ranks_and_a_resume_give_the_bits_of_one(lockstep, one_rank):
    options = (*all_three(lockstep), "exact=3")
    first = lockstep.train(*options, "trainer.devices=3", ok=False, PROBE="SIGTERM 6 0")
    halfway = load_checkpoint(first.dir / LAST)["state_dict"][f"network.{TRANSITIONS}"]
    last = lockstep.train(*options, run_dir=first.dir)
    assert "Resuming after step 7" in last.output
    assert gap(last.weights, one_rank.weights) == 0 and last.metrics["val"] == one_rank.metrics["val"]
    assert halfway.any() and not torch.equal(halfway, last.weights[TRANSITIONS])


@pytest.mark.deepspeed
def test_deepspeed_trains_them_too_and_refuses_the_crf_at_stage_3(lockstep, one_rank):
    options = (*all_three(lockstep), "strategy=deepspeed")
    assert gap(lockstep.train(*options, "trainer.devices=2").weights, one_rank.weights) < 1e-4
    assert "Set strategy.stage=2" in lockstep.train(*options, "strategy.stage=3", ok=False).output


@pytest.mark.kernels
@pytest.mark.addon("kernels")
def test_the_fused_kernels_and_their_adamw_train_them_too(lockstep):
    small = ("trainer.max_steps=3", "data.batch_size=3", "data.micro_batch_tokens=60", "trainer.limit_val_batches=0")
    options = (*all_three(lockstep), *small, "optim.eps=1e-4")
    assert gap(lockstep.train(*options, "model.kernels=fused").weights, lockstep.train(*options).weights) < 2e-5


# The CRF, and a kind's own parameters


@pytest.fixture(scope="module")
def crf(lockstep):
    task = lockstep.job(lockstep.tasks("places"), *CRF).network.double().tasks["places"]
    task.parameters["transitions"].data.normal_(generator=torch.Generator().manual_seed(0))
    return task


def scores_of_paths(task, logits):
    moves = task.parameters["transitions"].detach()
    return {
        path: logits[range(len(path)), path].sum() + moves[(-1, *path), (*path, -1)].sum()
        for path in itertools.product(range(task.outputs), repeat=len(logits))
    }


def random_logits(task, words, seed=0):
    return torch.randn(words, task.outputs, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def test_the_crfs_loss_is_that_of_all_paths_written_out(crf):
    targets = [[0, 2, 3, 1], [1], [2, UNSEEN, 0]]
    logits, wanted = [random_logits(crf, len(target), seed) for seed, target in enumerate(targets)], 0
    for target, own in zip(targets, logits, strict=True):
        scores = scores_of_paths(crf, own)
        true = [path for path in scores if all(tag in (at, UNSEEN) for tag, at in zip(target, path, strict=True))]
        wanted -= torch.log(sum(scores[path].exp() for path in true) / sum(score.exp() for score in scores.values()))
    examples = [Example.of([crf.tokenizer.window([5] * len(each), picks=range(len(each)))], each) for each in targets]
    assert float(crf.loss(torch.cat(logits), Batch(examples))) == pytest.approx(float(wanted), abs=1e-10)


def test_the_crfs_path_is_the_best_one_that_the_scheme_allows(crf):
    changed = 0
    for words, seed in itertools.product((1, 2, 4), range(5)):
        log_probs = random_logits(crf, words, seed).log_softmax(-1)
        scores = scores_of_paths(crf, log_probs)
        best = max((path for path in scores if crf.moves[(-1, *path), (*path, -1)].min() == 0), key=scores.get)
        total = sum(score.exp() for score in scores.values())
        marginals = [sum(scores[path].exp() for path in scores if path[at] == best[at]) / total for at in range(words)]
        assert crf.best_path(log_probs) == (list(best), pytest.approx(list(map(float, marginals))))
        changed += list(best) != log_probs.argmax(-1).tolist()
    assert changed > 5


def test_a_saved_model_and_init_from_have_the_learnt_transitions(lockstep, one_rank):
    later = lockstep.job(lockstep.tasks("places"), *CRF, f"init_from={one_rank.dir}")
    for network in (load_network(one_rank.dir), later.network):
        assert torch.equal(network.tasks["places"].parameters["transitions"], one_rank.weights[TRANSITIONS])
    more = "tasks.places.labels=[O,B-COL,B-LOC,I-LOC,B-NEW]"
    other = lockstep.job(lockstep.tasks("places"), *CRF, f"init_from={one_rank.dir}", more).network.tasks["places"]
    assert torch.equal(other.parameters["transitions"], torch.zeros(6, 6))


def test_each_network_and_each_copy_of_one_reads_its_own_parameters(lockstep):
    job = lockstep.job(lockstep.tasks("places"), *CRF)
    copies = [copy.deepcopy(job.network), pickle.loads(pickle.dumps(job.network))]
    for network in (job.network, package.MultiTaskModule(job.data).network, *copies):
        assert network.tasks["places"].parameters["transitions"] is network.get_parameter(TRANSITIONS)
    assert not job.data.tasks["places"].parameters  # this one goes to the loader's workers


class AcrossTheBatch(Classification):
    loss_over = "batch"

    def new_parameters(self):
        return {"scale": torch.tensor(3.0)}

    def loss(self, logits, batch):
        return super().loss((logits - logits.mean(0)) * self.learnt("scale", logits), batch)


def first_step(job):
    return next(iter(job.data.train_dataloader()))[0]


def test_a_loss_over_the_whole_batch_gives_its_parameters_their_gradient(lockstep):
    kind = f"tasks.pair.kind={__name__}.AcrossTheBatch"
    job = lockstep.job(lockstep.tasks("pair"), kind, "tasks.pair.loss_weight=1", "data.micro_batch_size=3")
    network, step = job.network.double(), first_step(job)
    task, whole = network.tasks["pair"], Batch([example for micro in step for example in micro.data.examples])
    (wanted,) = torch.autograd.grad(task.loss(network("pair", whole), whole) / whole.weight, task.parameters["scale"])
    loss_of = StepLoss(network, step, Ranks(), seed=0)
    loss_of.look_ahead(list(step), hold_first=True)
    sum(map(loss_of, step)).backward()
    assert len(step) > 1 and wanted and torch.isclose(task.parameters["scale"].grad, wanted, rtol=1e-9, atol=0)


# R-Drop, and views


def r_drop_term(lockstep, *options):
    job = lockstep.job(*options)
    network, step = job.network.double(), first_step(job)
    losses = [sum(map(StepLoss(network, step, Ranks(), 0, features=each), step)) for each in ([RDrop()], [])]
    return (losses[0] - losses[1]).item()


@pytest.mark.parametrize("task", ["colour", "amount", "places", "cloze"])
def test_r_drops_term_is_above_zero_however_the_batch_is_cut(lockstep, task):
    whole = r_drop_term(lockstep, lockstep.tasks(task))
    assert whole > 1e-6
    assert r_drop_term(lockstep, lockstep.tasks(task), "data.micro_batch_tokens=18") == pytest.approx(whole, rel=1e-8)


def test_r_drop_without_dropout_is_refused(lockstep):
    with pytest.raises(InputError, match="colour has no dropout"):
        lockstep.job(lockstep.tasks("colour"), R_DROP, "model.dropout=0")


# Layer-wise decay, and parameter groups


def test_each_layer_has_its_rate_and_keeps_its_weight_decay(lockstep):
    job = lockstep.job(lockstep.tasks("places"), *CRF, "optim.head_lr_factor=10", "optim.weight_decay=0.1")
    optimizer = job.model.optimization.build(job.network, [LayerDecay(0.5)])
    group_of = {parameter: group for group in optimizer.param_groups for parameter in group["params"]}
    rates = {"heads.": 1e-2, ".layer.1.": 1e-3, ".layer.0.": 5e-4, ".embeddings.": 2.5e-4}
    for name, parameter in job.network.named_parameters():
        (rate,) = (rate for part, rate in rates.items() if part in name)
        assert group_of[parameter]["lr"] == pytest.approx(rate), name
        assert group_of[parameter]["weight_decay"] == (0.1 if parameter.dim() > 1 else 0), name


def test_a_run_trains_with_those_groups(one_rank):
    groups = load_checkpoint(one_rank.dir / LAST)["optimizer_states"][0]["param_groups"]
    rates = {group["name"]: group["initial_lr"] for group in groups}
    assert [rates[f"pretrained_{layer}"] for layer in range(3)] == pytest.approx([6.4e-4, 8e-4, 1e-3])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda groups: groups[1:], "word_embeddings.weight in 0 parameter groups"),
        (lambda groups: groups + groups[:1], "word_embeddings.weight in 2 parameter groups"),
        (lambda groups: [group | {"momentum": 0.9} for group in groups], "'momentum', which AdamW does not take"),
    ],
)
def test_groups_that_cannot_work_are_refused(lockstep, change, message):
    job, feature = lockstep.job(lockstep.tasks("colour")), package.Feature()
    feature.parameter_groups = lambda network, groups: change(groups)
    with pytest.raises(InputError, match=message):
        job.model.optimization.build(job.network, [feature])
