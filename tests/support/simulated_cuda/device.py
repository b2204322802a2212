"""Tensors that report the device "cuda" and hold CPU values. It uses private parts of torch."""

import os
from types import SimpleNamespace

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule
from torch.optim import optimizer
from torch.utils import _foreach_utils
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from tests.support.simulated_cuda import flash, graphs

aten = torch.ops.aten
MAY_MIX_DEVICES = {aten.copy_.default, aten.index.Tensor, aten.index_put_.default, aten.index_put.default}
READ_VALUES = {aten._local_scalar_dense, aten.item, aten.is_nonzero, aten.nonzero, aten.equal, aten.masked_select}
STAND_INS = {aten._flash_attention_forward: flash.forward, aten._flash_attention_backward: flash.backward}
# Only CUDA's softmax takes 16 bits and gives 32.
STAND_INS[aten._softmax] = lambda values, dim, widen: (values.float() if widen else values).softmax(dim)
STAND_INS[aten._softmax_backward_data] = lambda gradient, output, dim, dtype: aten._softmax_backward_data(
    gradient, output, dim, output.dtype
).to(dtype)


def _addmm(bias, first, second, *out_dtype, **options):
    """Only CUDA's takes 16 bits and adds to 32."""
    if out_dtype:
        assert first.dtype == second.dtype and (bias.dtype,) == out_dtype == (torch.float32,)
        first, second = first.float(), second.float()
    return torch.addmm(bias, first, second, **options)


def _embedding(table, indices, *options):
    """With `$SIMULATE_MEMORY=N`, a pass of more than N tokens does not fit."""
    if indices.numel() > float(os.environ.get("SIMULATE_MEMORY", "inf")):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
    return aten.embedding(table, indices, *options)


def _embedding_backward(gradient, indices, *options):
    assert not 1024 < indices.numel() <= 3072, "CUDA's kernel has a race at this size"
    return aten.embedding_dense_backward(gradient, indices, *options)


STAND_INS |= {aten.addmm: _addmm, aten.embedding: _embedding, aten.embedding_dense_backward: _embedding_backward}

operators = graphs.counts  # all that was launched on the device


class NoWaits(Callback):
    """Makes a wait for the device inside a training step an error."""

    inside = False

    def on_train_batch_start(self, *_):
        NoWaits.inside = True

    def on_train_batch_end(self, *_):
        NoWaits.inside = False

    on_exception = on_train_batch_end


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host, device):
        layout = {"strides": host.stride(), "storage_offset": host.storage_offset()}
        tensor = torch.Tensor._make_wrapper_subclass(cls, host.shape, **layout, dtype=host.dtype, device=device)
        tensor.host = host
        return tensor

    def tolist(self):
        return self.cpu().tolist()

    def data_ptr(self):
        return self.host.data_ptr()

    @property
    def data(self):
        return torch.Tensor.data.__get__(self)

    @data.setter
    def data(self, other):
        torch.Tensor.data.__set__(self, other)
        self.host = other.host

    def __deepcopy__(self, memo):
        twin = self.detach().clone()
        return torch.nn.Parameter(twin, self.requires_grad) if isinstance(self, torch.nn.Parameter) else twin

    def __reduce_ex__(self, protocol):
        return self.host.__reduce_ex__(protocol)

    @classmethod
    def __torch_dispatch__(cls, operator, _, args=(), kwargs=None):
        return _run(operator, args, kwargs or {})


class _Simulation(TorchDispatchMode):
    def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
        return _run(operator, args, kwargs or {})


def _refuse_misuse(operator, tensors, device, non_blocking):
    on_device = [each for each in tensors if isinstance(each, OnDevice)]
    if on_device and operator not in MAY_MIX_DEVICES and len({each.device for each in tensors if each.dim()}) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device: {operator}")
    downloads = operator.overloadpacket in READ_VALUES or device.type == "cpu"
    uploads = not on_device and operator is aten._to_copy.default and not non_blocking
    if NoWaits.inside and (downloads or uploads):
        raise RuntimeError(f"The step waits for the device: {operator}")
    if graphs.Graph.capturing and (downloads or len(on_device) < len(tensors)):
        raise RuntimeError(f"The host takes part in a captured operator: {operator}")


def _run(operator, args, kwargs):
    if operator is aten.is_pinned.default:
        return True
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    on_device, asked = [each for each in tensors if isinstance(each, OnDevice)], kwargs.get("device")
    if not on_device and (asked is None or asked.type != "cuda"):
        return operator(*args, **kwargs)
    composite = torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), "CompositeImplicitAutograd")
    if composite and torch.is_inference_mode_enabled():
        with _Simulation():
            return operator.decompose(*args, **kwargs)
    operators[operator.overloadpacket.__name__] += 1
    device = torch.device("cuda", 0) if asked == torch.device("cuda") else asked or on_device[0].device
    _refuse_misuse(operator, tensors, device, kwargs.get("non_blocking"))

    graph = graphs.Graph.capturing
    given = {id(getattr(each, "host", each)): each for each in tensors}
    args, kwargs = tree_map(lambda each: each.host if isinstance(each, OnDevice) else each, (args, kwargs))
    with torch._C._DisableAutocast():
        on_cpu = {} if asked is None else {"device": torch.device("cpu")}
        function = STAND_INS.get(operator.overloadpacket, operator)
        result = (
            graph.record(operator, function, args, kwargs | on_cpu) if graph else function(*args, **kwargs | on_cpu)
        )

    def wrapped(each):
        if not isinstance(each, torch.Tensor) or device.type == "cpu":
            return each
        if id(each) in given and operator._schema.is_mutable:
            return given[id(each)]
        with torch.inference_mode(each.is_inference()):
            return OnDevice(each, device)

    result = tree_map(wrapped, result)
    if graph and not operator.is_view:
        graph.uses(on_device)
        if not operator._schema.is_mutable:
            graph.allocated(tree_leaves(result))
    return result


def install():
    """Give this process two simulated GPUs. gloo stands in for NCCL."""
    answers = dict.fromkeys(("_lazy_init", "set_device", "empty_cache", "synchronize", "set_rng_state_all"))
    answers |= {"manual_seed_all": None, "get_rng_state_all": [], "is_current_stream_capturing": False}
    answers |= {"device_count": 2, "current_device": 0, "is_available": True, "is_bf16_supported": True}
    answers |= {"get_device_name": "simulated"}
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    torch.cuda.get_device_capability = lambda *_: (7, 5) if os.environ.get("SIMULATE_OLD_GPU") else (8, 0)
    torch.cuda.get_device_properties = lambda *_: SimpleNamespace(total_memory=16 * 2**30)
    torch.cuda.manual_seed = torch.default_generator.manual_seed
    graphs.install()
    torch.Tensor.pin_memory = torch.Tensor.clone
    join = dist.init_process_group
    dist.init_process_group = lambda backend=None, **options: join("gloo", **options)
    LightningModule.cpu = lambda self: self  # moving fails while anything else holds the parameters
    optimizer._foreach_supported_types.append(OnDevice)
    _foreach_utils._foreach_supported_types.append(OnDevice)
    torch._C._set_only_lift_cpu_tensors(True)
    torch.__future__.set_swap_module_params_on_conversion(True)
    torch.autograd.set_multithreading_enabled(False)
    _Simulation().__enter__()
