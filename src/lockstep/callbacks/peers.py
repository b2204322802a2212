"""How one callback finds another."""

from typing import TypeVar

from lightning.pytorch import Callback, Trainer

from lockstep.errors import InputError

C = TypeVar("C", bound=Callback)


def find_all(trainer: Trainer, kind: type[C]) -> list[C]:
    return [callback for callback in trainer.callbacks if isinstance(callback, kind)]  # type: ignore[attr-defined]


def require(trainer: Trainer, kind: type[C], by: Callback) -> C:
    if not (found := find_all(trainer, kind)):
        raise InputError(f"{type(by).__name__} needs lockstep.callbacks.{kind.__name__} among the callbacks.")
    return found[0]
