"""Tells whether any parameter may have been given other memory, without looking at each one.

The kernels read weights and write gradients at fixed addresses, and torch keeps no record of `weight.data = other` or
of `weight.grad = None`. To compare all addresses in each step would take the host a third of the step.
"""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook


class _Watched(nn.Parameter):
    """Counts each use by which Python code can move a weight or its gradient. Operators on it are not slowed."""

    uses = 0

    def __setattr__(self, name: str, value: Any) -> None:
        _count()
        super().__setattr__(name, value)

    def set_(self, *arguments: Any, **keywords: Any) -> Any:
        _count()
        return super().set_(*arguments, **keywords)

    @property
    def grad(self) -> Any:
        _count()  # the reader may go on to set its `data`
        return super().grad

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        Tensor.grad.__set__(self, value)  # type: ignore[union-attr]

    @grad.deleter
    def grad(self) -> None:
        self.grad = None


def _count(*_: Any) -> None:
    _Watched.uses += 1


register_module_parameter_registration_hook(_count)  # for `module.weight = another_parameter`


class Watch:
    """Until `close`, `parameters` are of a subclass of `nn.Parameter`. They are saved and pickled as plain ones."""

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        self._parameters, self._uses = list(parameters), -1
        for parameter in self._parameters:
            if type(parameter) is nn.Parameter:
                parameter.__class__ = _Watched
        self._sees_all = all(type(parameter) is _Watched for parameter in self._parameters)

    @property
    def untouched(self) -> bool:
        """Whether nothing can have moved since `reset`."""
        return self._sees_all and self._uses == _Watched.uses

    def reset(self) -> None:
        self._uses = _Watched.uses

    def close(self) -> None:
        """Torch's own optimizers are slower on a subclass."""
        self._sees_all = False
        for parameter in self._parameters:
            if type(parameter) is _Watched:
                parameter.__class__ = nn.Parameter  # type: ignore[assignment]
