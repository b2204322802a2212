"""A plain PyTorch loop: stock `transformers` models, padded batches, mean losses, one process.

From Lockstep it takes only the initial weights and each step's tokenised examples.
"""

import copy
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from transformers import BertModel

from lockstep.tasks.labels import class_weights


class OwnHead(torch.nn.Module):
    """A stock encoder under a copy of a user's head."""

    def __init__(self, config, head, per_token):
        super().__init__()
        self.bert, self.head = BertModel(config, add_pooling_layer=False), copy.deepcopy(head)
        self.per_token = per_token

    def forward(self, *inputs):
        hidden = self.bert(*inputs).last_hidden_state
        return SimpleNamespace(logits=self.head(hidden if self.per_token else hidden[:, 0]))


def stock_models(network):
    """One stock model per task, all sharing one encoder, with its parameters under Lockstep's names."""
    initial, shared, models = dict(network.named_parameters()), {}, {}
    for name, task in network.tasks.items():
        labels = {} if task.head == "masked_lm" else {"num_labels": task.outputs}
        config, head = network.encoder.pretrained.configured(**labels), network.head(name)
        model = (
            OwnHead(config, head.model, task.head == "token") if task.spec.head else head.auto_class.from_config(config)
        )
        model.double()
        ours = {}
        for key, parameter in model.named_parameters(remove_duplicate=False):
            in_head = f"heads.for_{name}.model.{key.removeprefix('head.')}"
            in_encoder = f"encoder.model.{key.removeprefix('bert.')}"
            target = ours.setdefault(id(parameter), in_head if in_head in initial else in_encoder)
            owner, _, leaf = key.rpartition(".")
            if target not in shared:
                shared[target] = torch.nn.Parameter(initial[target].detach().double().clone())
            ours[key] = (model.get_submodule(owner), leaf, shared[target])
        for owner, leaf, parameter in (value for key, value in ours.items() if isinstance(key, str)):
            setattr(owner, leaf, parameter)
        models[name] = model
    return models, shared


def forward(model, examples):
    """The model's output, the places that the head reads in each window, and the targets."""
    ids, types, picks = [], [], []
    for example in examples:
        start = 0
        for length in example.lengths:
            ids.append(torch.tensor(example.ids[start : start + length]))
            types.append(torch.tensor(example.types[start : start + length]))
            picks.append([pick - start for pick in example.picks if start <= pick < start + length])
            start += length
    mask = pad_sequence([torch.ones_like(row) for row in ids], batch_first=True)
    output = model(pad_sequence(ids, batch_first=True), mask, pad_sequence(types, batch_first=True))
    target = torch.tensor(np.concatenate([example.target for example in examples]), dtype=torch.float64)
    return output, picks, target


def mean_loss(model, task, examples):
    (output, picks, target), kind = forward(model, examples), task.spec.kind
    if kind == "regression":
        return functional.mse_loss(output.logits[:, 0], (target - task.survey.means[0]) / task.survey.stds[0])
    logits = output.logits
    if task.head != "sequence":
        logits = torch.cat([window[positions] for window, positions in zip(logits, picks, strict=True)])
    weights = None if kind == "mlm" else torch.tensor(class_weights(task))
    return functional.cross_entropy(logits, target.long(), weights)


def one_task(job, models, draw, loss=mean_loss):
    task, batch = job.network.tasks[draw.task], job.splits["train"][draw.task].load(draw)
    examples, weight = batch.collate(range(len(batch.ids))).examples, task.spec.loss_weight
    return loss(models[draw.task], task, examples) * weight, weight


def plain_loop(job, settings, make_optimizer=None, decay=lambda done: 1 - done, after_step=None, step_loss=None):
    """The final weights. `after_step` is given the weights after each step.

    `step_loss(models, draw)` gives a step's loss, and the factor on the clipping limit.
    """
    optim = settings.optim
    models, parameters = stock_models(job.network)
    new = ("classifier", "qa_outputs", *(f"for_{name}." for name, task in job.network.tasks.items() if task.spec.head))
    groups = [
        {
            "params": [parameter],
            "lr": optim.lr * (optim.head_lr_factor if any(part in name for part in new) else 1),
            "weight_decay": optim.weight_decay * (parameter.dim() > 1),
        }
        for name, parameter in parameters.items()
    ]
    optimizer = (make_optimizer or partial(torch.optim.AdamW, betas=optim.betas, eps=optim.eps))(groups)
    steps, warm = len(job.plan), round(optim.warmup * len(job.plan))
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda s: (s + 1) / warm if s < warm else decay((s - warm) / (steps - warm))
    )
    for draw in job.plan:
        for parameter in parameters.values():
            parameter.grad = torch.zeros_like(parameter)
        loss, weight = (step_loss or partial(one_task, job))(models, draw)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters.values(), settings.trainer.gradient_clip_val * weight)
        optimizer.step()
        scheduler.step()
        if after_step:
            after_step({name: parameter.detach().clone() for name, parameter in parameters.items()})
    return {name: parameter.detach() for name, parameter in parameters.items()}
