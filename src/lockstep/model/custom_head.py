"""A user's own head, from the task key `head: {_target_: my.Head, other: arguments}`."""

import copy
import inspect
import json
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lockstep.errors import InputError
from lockstep.imports import resolve
from lockstep.model.dropout import KeyedDropout
from lockstep.model.encoder import Encoder
from lockstep.model.heads import Head
from lockstep.model.masks import Masks
from lockstep.seeds import seed_for
from lockstep.tasks.base import Task
from lockstep.torch_internals import is_batch_norm

SIZES = ("hidden_size", "outputs")  # the arguments that Lockstep gives
TRIAL_ROWS = 5


class CustomHead(Head):
    """Wraps a module that maps hidden states [n, hidden_size] to logits [n, outputs].

    `_target_` names an `nn.Module` class, or a function that returns a module. It is called with
    `hidden_size`, `outputs` and the other keys, while torch's generator is seeded by `seed` and the
    task's name. A short trial then refuses a module that depends on the layout or cannot be saved.
    """

    def __init__(self, task: Task, encoder: Encoder, seed: int) -> None:
        super().__init__(task, encoder)
        config, arguments = encoder.pretrained.config, dict(task.spec.head or {})
        self.target = arguments.pop("_target_", None)
        self.hidden_size = config.hidden_size
        self.outputs = config.vocab_size if task.head == "masked_lm" else task.outputs
        build = partial(self._build, self._resolve(arguments), arguments)
        key = seed_for(seed, "head", task.name)
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            self.model = build(key)
            self._check_state(again=build(key), reseeded=build(key + 1))
            self._check_rows(self.model)
            self._check_rows(build(key).train())
        self.own = [name for name, _ in self.model.named_parameters()]
        self.new = set(self.own)

    def _error(self, message: str) -> InputError:
        return InputError(f"tasks.{self.task_name}.head: {self.target} {message}")

    def _resolve(self, arguments: dict[str, Any]) -> Callable[..., Any]:
        key = f"tasks.{self.task_name}.head"
        if not isinstance(self.target, str) or not {".", ":"} & set(self.target):
            raise InputError(f"{key}._target_: give the head's import path, such as my_heads.Mlp.")
        for name, value in arguments.items():
            if name in SIZES:
                raise InputError(f"{key}.{name}: Lockstep sets this argument itself. Remove it.")
            try:
                json.dumps(value)
            except TypeError:
                raise InputError(f"{key}.{name}: only numbers, text, lists and mappings can be saved.") from None
        found = resolve(self.target, {}, f"{key}._target_")
        # A saved model names its head too, so it must not be able to call just any function or class.
        builds = inspect.isfunction(found) or (inspect.isclass(found) and issubclass(found, nn.Module))
        if not (builds and set(SIZES) <= set(inspect.signature(found).parameters)):
            raise self._error("is neither an nn.Module class nor a function that takes `hidden_size` and `outputs`.")
        return found

    def _build(self, factory: Callable[..., Any], arguments: dict[str, Any], seed: int) -> nn.Module:
        torch.default_generator.manual_seed(seed)
        arguments = {"hidden_size": self.hidden_size, "outputs": self.outputs} | arguments
        try:
            model = factory(**json.loads(json.dumps(arguments)))  # as a saved model will give them
        except Exception as error:  # the user's code may raise anything
            given = ", ".join(f"{name}={value!r}" for name, value in arguments.items())
            raise self._error(f"cannot be built with {given}: {error}") from None
        if not isinstance(model, nn.Module):
            raise self._error(f"returned a {type(model).__name__}, not an nn.Module.")
        for name, module in model.named_modules():
            if is_batch_norm(module):
                raise self._error(f"has a BatchNorm ({name}), whose result depends on the layout. Use LayerNorm.")
        self._run(model.eval())  # lazy layers get their weights here
        return model

    def _run(self, model: nn.Module, rows: slice = slice(None)) -> Tensor:
        """The logits for these `rows` of a fixed trial input, with keyed dropout."""
        generator = torch.Generator().manual_seed(0)
        hidden = torch.randn(TRIAL_ROWS, self.hidden_size, generator=generator)[rows]
        seeds = torch.randint(2**62, [TRIAL_ROWS], generator=generator)[rows]
        try:
            with KeyedDropout(Masks(seeds) if model.training else None):
                logits = model(hidden)
        except Exception as error:
            raise self._error(f"fails on hidden states of shape {list(hidden.shape)}: {error}") from None
        got = list(logits.shape) if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
        if got != (wanted := [len(hidden), self.outputs]):
            raise self._error(f"must map {list(hidden.shape)} to logits of shape {wanted}, and returned {got}.")
        return logits

    def _check_state(self, again: nn.Module, reseeded: nn.Module) -> None:
        """Only parameters are saved, so they must decide the result. The arguments are two more builds."""
        weights = dict(self.model.named_parameters())
        for name, weight in again.named_parameters():
            if not torch.equal(weight, weights[name]):
                raise self._error(f"starts {name} differently each time. Draw it with torch's default generator.")
        buffers = copy.deepcopy(dict(again.named_buffers()))
        self._run(again.train())
        for name, buffer in again.named_buffers():
            if name not in buffers or not torch.equal(buffer, buffers[name]):
                raise self._error(f"changes its buffer {name} as it runs, and only parameters are saved.")
        reseeded.load_state_dict(weights, strict=False)
        if not _close(self._run(reseeded), self._run(self.model)):
            raise self._error(
                "gives other logits when it is built again with the same parameters, and only parameters are saved. "
                "Make its random tensors parameters, and draw nothing in evaluation mode."
            )

    def _check_rows(self, model: nn.Module) -> None:
        """A micro-batch may hold any of the rows, and none at all if no token is picked."""
        cuts = [slice(1), slice(1, None)] if self.kind == "sequence" else [slice(0), slice(1), slice(1, None)]
        state = torch.get_rng_state()
        parts = [self._run(model, rows) for rows in cuts]
        if not torch.equal(torch.get_rng_state(), state):
            raise self._error(
                "draws random numbers that would depend on the layout. "
                "Only nn.Dropout and F.dropout, on tensors whose first dimension is the rows, are keyed by example."
            )
        if not _close(torch.cat(parts), self._run(model)):
            raise self._error("lets one row's logits depend on other rows, so its result would depend on the layout.")


def _close(first: Tensor, second: Tensor) -> bool:
    return torch.allclose(first, second, rtol=1e-3, atol=1e-4)
