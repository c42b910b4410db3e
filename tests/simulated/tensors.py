"""Tensors whose device really is `cuda` to torch, each around a CPU tensor with values or a meta tensor without."""

import atexit
import sys
import warnings
from functools import cache
from types import SimpleNamespace

import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, return_and_correct_aliasing

from tests.simulated import kernels

aten, CUDA = torch.ops.aten, torch.device("cuda", 0)
state = SimpleNamespace(values=True, live=0, peak=0, waits="default")

_READS = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten._unique2, aten.bincount}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_NO_HOST_SCALARS = {aten._fused_adamw_, aten._fused_adam_, aten.cat, aten.stack}
_RULED = {aten._to_copy, aten.copy_, aten.repeat_interleave, *_READS, *_INDEXING}


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner, /, requires_grad=None, **attributes):
        if requires_grad is not None:  # accelerate calls a parameter's class, and takes it for `nn.Parameter`.
            return torch.nn.Parameter(inner, requires_grad)
        layout = inner.shape, inner.stride(), inner.storage_offset()
        self = torch.Tensor._make_wrapper_subclass(cls, *layout, dtype=inner.dtype, device=CUDA)
        self.inner = inner
        if not hasattr(storage := inner.untyped_storage(), "held"):
            storage.held = _Held(storage.nbytes())
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _dispatch(func, args, kwargs or {})

    def __repr__(self):
        return f"OnDevice({self.inner})"

    def __format__(self, spec):
        return format(self.detach().cpu(), spec)

    def tolist(self):
        return self.cpu().tolist()

    def untyped_storage(self):
        return self.inner.untyped_storage()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
        return self.detach().cpu().numpy()

    def __reduce_ex__(self, protocol):
        return self.detach().cpu().__reduce_ex__(protocol)

    def __deepcopy__(self, memo):
        copy = self.detach().clone()
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy

    @property
    def data(self):
        return torch.Tensor.data.__get__(self)

    @data.setter
    def data(self, value):
        torch.Tensor.data.__set__(self, value)
        self.inner = value.inner


class _Held:
    def __init__(self, size):
        self.size, self.state = size, state
        state.live += size
        state.peak = max(state.peak, state.live)

    def __del__(self):
        self.state.live -= self.size


def _tensors(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif type(value) in (list, tuple) and value and type(value[0]) is not int:
            yield from _tensors(value)


def _mapped(function, value):
    if isinstance(value, torch.Tensor):
        return function(value)
    if type(value) not in (list, tuple):
        return value
    return type(value)([item if type(item) is int else _mapped(function, item) for item in value])


def _wait(reason):
    """As `torch.cuda.set_sync_debug_mode` reports it."""
    if state.waits == "error":
        raise RuntimeError(f"called a synchronizing CUDA operation ({reason})")
    if state.waits == "warn":
        warnings.warn(f"called a synchronizing CUDA operation ({reason})", stacklevel=5)


def _apply_rules(func, args, kwargs, host, to_device):
    """Raise or wait where CUDA would."""
    operator = func.overloadpacket
    if operator in (aten._to_copy, aten.copy_):
        if (host or not to_device) and not (kwargs.get("non_blocking") or args[2:] == (True,)):
            _wait("a blocking copy")
    elif operator in _INDEXING and isinstance(args[0], OnDevice) and not any(t.ndim for t in args[2:3] if _on_host(t)):
        if any(index is not None and (index.dtype == torch.bool or _on_host(index)) for index in args[1]):
            _wait("indexing by a mask or from the host")
    elif to_device and "device" not in kwargs and any(t.ndim or operator in _NO_HOST_SCALARS for t in host):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {func} found cuda:0 and cpu")
    if operator in _READS or (func is aten.repeat_interleave.Tensor and kwargs.get("output_size") is None):
        _wait(operator.__name__)
    if (generator := kwargs.get("generator")) is not None and generator.device.type != "cuda":
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")


def _on_host(tensor):
    return not isinstance(tensor, OnDevice)


def _inner(tensor):
    return tensor if _on_host(tensor) else tensor.inner


@cache
def _traits(func):
    return func.overloadpacket in _RULED, func._schema.is_mutable, torch.Tag.inplace_view in func.tags


def _dispatch(func, args, kwargs):
    tensors = list(_tensors([*args, *kwargs.values()]))
    host, wanted = list(filter(_on_host, tensors)), kwargs.get("device")
    if kwargs.get("pin_memory"):
        kwargs = {**kwargs, "pin_memory": False}
    to_device = wanted.type == "cuda" if wanted else len(host) < len(tensors)
    if not to_device and len(host) == len(tensors):
        return func(*args, **kwargs)
    ruled, writes, reshapes = _traits(func)
    if ruled or host or kwargs:
        _apply_rules(func, args, kwargs, host, to_device)
    inner_args, inner_kwargs = _mapped(_inner, args), {name: _mapped(_inner, value) for name, value in kwargs.items()}
    if wanted and to_device:
        inner_kwargs["device"] = torch.device("cpu" if state.values else "meta")
    if state.values:
        result = kernels.with_values(func, inner_args, inner_kwargs)
    else:
        result = kernels.without_values(func, inner_args, inner_kwargs, to_device)
    if writes and not reshapes:
        return kwargs.get("out", args[0]) if func._schema.returns else None
    if not to_device:
        return result
    result = _mapped(OnDevice, result)
    return return_and_correct_aliasing(func, args, kwargs, result) if reshapes else result


class _Factories(TorchDispatchMode):
    """Catches the operators that make a tensor on the device from none."""

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Nothing is compiled here, and the guard costs as much as an operator.

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not types and not kwargs:
            return func(*args)
        if types != (OnDevice,) and any(
            kind is not OnDevice and kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types
        ):
            return NotImplemented
        return _dispatch(func, args, kwargs or {})


def _unwatched(function):
    """For speed, where only the host is involved."""

    def run(*args, **kwargs):
        with _disable_current_modes():
            return function(*args, **kwargs)

    return run


def install(values):
    state.values = values
    torch.cuda.memory_allocated = lambda device=None: state.live
    torch.cuda.mem_get_info = lambda device=None: ((total := 81_559 * 2**20) - state.live, total)
    torch.cuda.max_memory_allocated = lambda device=None: state.peak
    torch.cuda.reset_peak_memory_stats = lambda device=None: setattr(state, "peak", state.live)
    torch.cuda.set_sync_debug_mode = lambda mode: setattr(state, "waits", mode)
    # Like the real one, this refuses an expanded tensor.
    torch.Tensor.pin_memory = lambda t, *_: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype).copy_(t)
    functional.scaled_dot_product_attention = kernels.fused_attention
    torch.__future__.set_overwrite_module_params_on_conversion(True)  # `.data =` cannot change a tensor's class.
    for module in ("torch.optim.optimizer", "torch.utils._foreach_utils"):  # So that torch takes CUDA's foreach paths.
        sys.modules[module]._foreach_supported_types.append(OnDevice)
    torch.load = _unwatched(torch.load)
    atexit.register(_Factories().__enter__().__exit__, None, None, None)
