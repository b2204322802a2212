"""The task key `head`: a user's own module in place of the family's head."""

import pytest
import torch

from lockstep.errors import InputError
from lockstep.mixing import Draw
from lockstep.model.network import Network
from lockstep.storage.initial_weights import start_from
from lockstep.storage.saved_model import load_network, save_description, save_weights
from lockstep.tasks.labels import Decisions
from lockstep.tasks.tagging import Tagging
from tests.support import corpus, heads

KINDS = corpus.present("colour", "pair", "colours", "amount", "places", "where", "cloze")
MLP = {"_target_": "tests.support.heads.Mlp", "width": 6}


@pytest.fixture(scope="module")
def job(lockstep):
    keys = [f"tasks.{name}.head.{key}={value}" for name in KINDS for key, value in MLP.items()]
    return lockstep.job(lockstep.tasks(*KINDS), *keys)


@pytest.fixture(scope="module")
def network_with(job):
    def network(seed=0, **head_of):
        tasks = {}
        for name, head in head_of.items():
            task = job.network.tasks[name]
            spec = task.spec.model_copy(update={"head": head})
            tasks[name] = type(task)(name, spec, task.survey, Decisions(task.max_length), task.tokenizer)
        return Network(job.network.encoder.pretrained, tasks, seed)

    return network


def save(network, folder):
    save_description(network, folder, seed=0)
    save_weights({name: weight.detach() for name, weight in network.named_parameters()}, folder, {})
    return folder


def weights(network, task):
    return torch.cat([weight.flatten() for weight in network.head(task).parameters()])


def test_every_kind_trains_and_is_saved_with_its_own_head(job, tmp_path):
    network, loaded = job.network.eval(), load_network(save(job.network, tmp_path))
    assert set(network.new_parameters()) == set(network.heads.parameters())
    for name, feed in job.splits["train"].items():
        batch, head = feed.load(Draw(name, len(feed), 0, 4, seed=0)).collate(range(4)), network.head(name).model
        assert isinstance(head, heads.Mlp) and head[0].out_features == 6
        logits = network(name, batch)
        places = batch.starts if feed.task.head == "sequence" else batch.picks
        assert torch.equal(logits, head(network.encoder(batch, places))) and torch.equal(logits, loaded(name, batch))
        feed.task.loss(logits, batch).backward()
        assert head[0].weight.grad.any()


@pytest.mark.addon("export", "predict")
def test_a_users_head_predicts_and_is_not_exported_to_transformers(job, tmp_path):
    from lockstep.addons.export.huggingface import plain_model
    from lockstep.addons.predict.predictor import Predictor

    network, loaded = job.network, load_network(save(job.network, tmp_path))
    assert Predictor(tmp_path).predict("pair", [("red cats", "a dog")])[0]["prediction"] in network.tasks["pair"].labels
    with pytest.raises(InputError, match=r"tasks\.pair\.head: .* is your own head.* format=onnx"):
        plain_model(loaded, "pair")


@pytest.mark.parametrize("head", [MLP, {"_target_": "tests.support.heads.lazy"}])
def test_first_weights_depend_on_the_seed_and_the_task_alone(network_with, head):
    torch.manual_seed(1)
    alone = network_with(pair=head)
    after_one = torch.get_rng_state()
    torch.manual_seed(1)
    mixed = network_with(amount=head, pair=head)
    assert torch.equal(torch.get_rng_state(), after_one)
    assert torch.equal(weights(alone, "pair"), weights(mixed, "pair"))
    assert torch.equal(weights(alone, "pair"), weights(network_with(pair=head), "pair"))
    assert weights(mixed, "pair")[0] != weights(mixed, "amount")[0]
    assert weights(alone, "pair")[0] != weights(network_with(seed=1, pair=head), "pair")[0]


def test_init_from_takes_a_head_only_if_it_is_defined_alike(network_with, tmp_path):
    sound = {"_target_": "tests.support.heads.Faulty", "fault": "none"}  # its names are also the default head's
    earlier = network_with(seed=1, pair=MLP, amount=MLP, colour=sound, places=None)
    later = network_with(pair=MLP, amount=MLP | {"width": 3}, colour=None, places=sound)
    before = {name: weights(later, name) for name in ("amount", "colour", "places")}
    assert start_from(later, save(earlier, tmp_path)) == ["pair"]
    assert torch.equal(weights(later, "pair"), weights(earlier, "pair")) and not later.head("pair").new
    assert all(torch.equal(weights(later, name), before[name]) and later.head(name).new for name in before)


class WithLayers(Tagging):
    def head_layers(self, hidden_size):
        return torch.nn.Sequential(torch.nn.Linear(hidden_size, 6), torch.nn.Tanh(), torch.nn.Linear(6, self.outputs))


def test_a_kinds_own_layers_are_seeded_and_carried_over_by_label(job, tmp_path):
    task = job.network.tasks["places"]

    def network(seed, labels):
        spec = task.spec.model_copy(update={"head": None, "labels": labels})
        own = WithLayers("places", spec, task.survey, Decisions(task.max_length), task.tokenizer)
        return Network(job.network.encoder.pretrained, {"places": own}, seed)

    earlier, later = network(1, task.labels), network(2, ["B-NEW", *task.labels])
    assert torch.equal(weights(earlier, "places"), weights(network(1, task.labels), "places"))
    old, new = earlier.head("places").model, later.head("places").model
    assert set(earlier.new_parameters()) == set(old.parameters()) and not torch.equal(old[0].weight, new[0].weight)
    start_from(later, save(earlier, tmp_path))
    assert torch.equal(old[0].weight, new[0].weight) and torch.equal(old[2].weight, new[2].weight[1:])


@pytest.mark.addon("export")
def test_a_kinds_own_layers_are_not_exported_to_transformers(lockstep):
    from lockstep.addons.export.huggingface import plain_model

    job = lockstep.job(lockstep.tasks("places"), f"tasks.places.kind={__name__}.WithLayers")
    with pytest.raises(InputError, match="places: no `transformers` class can hold the head of the kind"):
        plain_model(job.network, "places")


def test_a_head_whose_code_has_changed_is_refused(network_with, tmp_path, monkeypatch):
    head = {"_target_": "tests.support.heads.lazy"}
    save(network_with(pair=head), tmp_path)
    monkeypatch.setattr(heads, "lazy", lambda hidden_size, outputs: torch.nn.Linear(hidden_size, outputs, bias=False))
    with pytest.raises(InputError, match=r"has changed since .* parameter bias"):
        load_network(tmp_path)
    with pytest.raises(InputError, match="has changed since"):
        start_from(network_with(pair=head), tmp_path)


def faulty(fault):
    return {"_target_": "tests.support.heads.Faulty", "fault": fault}


@pytest.mark.parametrize(
    ("head", "message"),
    [
        ({}, "_target_: give the head's import path"),
        ({"_target_": "tests.support.heads.Absent"}, "cannot import"),
        ({"_target_": "textwrap.fill", "text": "a"}, "neither an nn.Module class nor a function"),
        ({"_target_": "tests.support.heads.no_module"}, "not an nn.Module"),
        ({"_target_": "tests.support.heads.batch_norm"}, "BatchNorm"),
        (MLP | {"widht": 3}, "unexpected keyword argument 'widht'"),
        (MLP | {"outputs": 3}, "outputs: Lockstep sets this"),
        (MLP | {"width": torch.tanh}, "width: only numbers"),
        (faulty("wide"), r"must map \[5, 16\] to logits of shape"),
        (faulty("squeezes"), r"must map \[1, 16\]"),
        (faulty("view"), r"fails on hidden states of shape \[0, 16\]"),
        (faulty("numpy"), "starts classifier.bias differently"),
        (faulty("counts"), "changes its buffer shift"),
        (faulty("random_buffer"), "only parameters are saved"),
        (faulty("centres"), "depend on other rows"),
        (faulty("centres_in_training"), "depend on other rows"),
        (faulty("noise"), "draws random numbers"),
    ],
)
def test_a_head_that_cannot_work_is_refused_by_name(network_with, head, message):
    with pytest.raises(InputError, match=rf"^tasks\.places\.head.*{message}"):
        network_with(places=head)
