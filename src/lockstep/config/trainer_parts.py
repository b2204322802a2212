"""The strategy, and the user's callbacks and features, as `training.build` needs them."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import instantiate
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy, Strategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from lockstep.config.resolvers import escaped
from lockstep.credentials import masked, revealed
from lockstep.distributed.layout import Layout
from lockstep.distributed.zero import ZeroStrategy
from lockstep.errors import InputError, LockstepError
from lockstep.feature import Feature
from lockstep.settings import Targets
from lockstep.storage.checkpoints import LAST


def placement(layout: Layout, strategy_name: str, zero_stage: int, precision: str) -> dict[str, Any]:
    """The `Trainer` arguments that say where it runs. The ranks have been started, so Lightning starts none."""
    strategy: Strategy
    if strategy_name == "deepspeed":
        strategy = ZeroStrategy(zero_stage, half="16" in precision)
    elif layout.world_size > 1:
        strategy = DDPStrategy()
    else:
        strategy = SingleDeviceStrategy(layout.device)
    return {
        "accelerator": layout.accelerator,
        "devices": list(layout.gpus) or layout.devices,
        "num_nodes": layout.nodes,
        "strategy": strategy,
        "plugins": TorchElasticEnvironment() if isinstance(strategy, DDPStrategy) else LightningEnvironment(),
    }


def callbacks(targets: Targets, run_dir: Path) -> list[Callback]:
    """The user's callbacks. A `ModelCheckpoint` writes to `checkpoints/<its name>/` unless it has a `dirpath`."""
    made, ours = [], (run_dir / LAST).parent
    for name, target in targets.items():
        callback = _instantiate(f"callbacks.{name}", target, Callback)
        if isinstance(callback, ModelCheckpoint):
            callback.dirpath = callback.dirpath or str(ours / name)
            if Path(callback.dirpath).resolve() == ours.resolve():
                raise InputError(f"callbacks.{name}.dirpath: {ours} holds the run's own checkpoints. Leave it out.")
        made.append(callback)
    return made


def features(targets: Targets) -> list[Feature]:
    return [_instantiate(f"features.{name}", target, Feature) for name, target in targets.items()]


@contextmanager
def misconfigurations_as_input_errors() -> Iterator[None]:
    try:
        yield
    except (MisconfigurationException, RuntimeError) as error:
        raise InputError(f"trainer: {_one_line(error)}") from None


@contextmanager
def as_input_errors(key: str) -> Iterator[None]:
    """For making the object that the setting `key` describes."""
    try:
        yield
    except LockstepError:
        raise
    except Exception as error:
        cause = error.__cause__ if isinstance(error, InstantiationException) else None
        raise InputError(f"{key}: {_one_line(cause or error)}") from None


def factory_of(key: str, target: Mapping[str, Any], kind: type) -> partial[Any]:
    """The class or function `_target_` with its arguments, which it must be able to take."""
    if "_target_" not in target:
        raise InputError(f"{key}._target_ is missing.")
    with as_input_errors(key):
        factory = instantiate(escaped(revealed(key, dict(target))), _convert_="all", _partial_=True)
        if isinstance(factory.func, type):
            _check_kind(key, target, factory.func, kind)
        inspect.signature(factory.func).bind_partial(*factory.args, **factory.keywords)
    return factory


def _instantiate(key: str, target: Mapping[str, Any], kind: type) -> Any:
    with as_input_errors(key):
        made = factory_of(key, target, kind)()
    _check_kind(key, target, type(made), kind)
    return made


def _check_kind(key: str, target: Mapping[str, Any], found: type, kind: type) -> None:
    if not issubclass(found, kind):
        raise InputError(
            f"{key}: {target['_target_']} is not a {'Lockstep' if kind is Feature else 'Lightning'} {kind.__name__}."
        )


def _one_line(error: BaseException) -> str:
    return " ".join(masked(str(error)).split())[:300]
