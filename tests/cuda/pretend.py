"""A pretend CUDA device: tensors whose data is on the CPU, and which keep CUDA's rules.

It is a Tensor subclass with patched factories, and not a torch mode, so it holds in every thread.
It does not imitate CUDA's rounding, its order of summing or its speed.
"""

import sys
from contextlib import contextmanager
from dataclasses import dataclass, field

import pytest
import torch
import torch_geometric  # noqa: F401  (it scripts functions as it loads, and must see the real torch)
from torch import Tensor

from lidaraudit.skeleton import batches as sizes
from lidaraudit.skeleton import draws

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
ASSERTED = "CUDA error: device-side assert triggered"

_FACTORIES = ("tensor", "as_tensor", "arange", "zeros", "ones", "empty", "full", "eye", "rand", "randn")
_METADATA = {"__get__", "dim", "size", "numel", "is_floating_point", "__hash__"}
_WIDE_UNSIGNED = {getattr(torch, name) for name in ("uint16", "uint32", "uint64") if hasattr(torch, name)}
_MATMUL = {"matmul", "__matmul__", "mm", "bmm", "mv", "dot", "einsum", "addmm"}
_SUBSCRIPTS = {"__getitem__", "__setitem__"}
_GATHERING = {"index_select", "gather", "index_add_", "scatter_", "scatter_add_", "scatter_reduce_"}
_NO_CPU_SCALARS = _GATHERING | {"cat", "stack", "searchsorted", "isin"}
_INDEXING = _SUBSCRIPTS | _GATHERING | {"index_fill", "index_fill_", "index_copy_"}

_plain, _real_to = torch._C.DisableTorchFunctionSubclass, Tensor.to


@dataclass
class Gpu:
    free: int = 4 << 30
    operations: int = 0
    violations: list[str] = field(default_factory=list)
    """Breaches of CUDA's rules. They are raised too, but the code under test may catch them."""
    faults: int = 0
    """How many have been raised."""
    _error: Exception | None = None
    _within: str = ""
    _lasting: bool = False

    def fail(self, error, within="", *, lasting=False):
        """Raise `error` from each operation under a call whose `path:function` holds `within`.

        After a lasting fault, such as a device-side assert, every operation raises it.
        """
        self._error, self._within, self._lasting = error, within, lasting

    def operate(self):
        self.operations += 1
        if self._error and any(self._within in call for call in _calls()):
            self.faults += 1
            self._within = "" if self._lasting else self._within
            raise type(self._error)(*self._error.args)

    def refuse(self, kind, message):
        self.violations.append(f"{next((call for call in _calls() if '/lidaraudit/' in call), '')}: {message}")
        raise kind(message)


def _calls():
    frame = sys._getframe(1)
    while frame := frame.f_back:
        yield f"{frame.f_code.co_filename}:{frame.f_code.co_name}"


class CudaTensor(Tensor):
    gpu: Gpu
    device, is_cuda, is_cpu = CUDA, True, False

    def __repr__(self):
        return f"CudaTensor({self.cpu()!r})"

    def __len__(self):
        with _plain():
            return self.shape[0]

    def numpy(self):
        self.gpu.refuse(TypeError, "can't convert cuda:0 device type tensor to numpy")

    def __array__(self, *args, **kwargs):
        return self.numpy()

    def cpu(self):
        return self.to(CPU)

    def new_tensor(self, data, dtype=None):
        return torch.tensor(data, dtype=dtype or self.dtype, device=CUDA)

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        with _plain():
            if name in _METADATA:
                return _on_device(func(*args, **kwargs))
            cls.gpu.operate()
            tensors = list(_tensors((*args, *kwargs.values())))
            _check_devices(name, args, tensors)
            _check_types(name, tensors)
            try:
                result = func(*args, **({**kwargs, "device": CPU} if "device" in kwargs else kwargs))
            except (IndexError, RuntimeError) as error:
                bad_index = "out of range" in str(error) or "out of bounds" in str(error)
                if bad_index and name in _INDEXING and len(tensors) > 1:
                    cls.gpu.fail(RuntimeError(ASSERTED))
                    cls.gpu.operate()
                raise
            to_host = kwargs.get("device") is not None and not _is_cuda(kwargs["device"])
            from_host = name in ("copy_", "__getitem__") and type(args[0]) is Tensor
            return result if to_host or from_host else _on_device(result)


def _tensors(values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _on_device(value):
    if type(value) is Tensor:
        return value.as_subclass(CudaTensor)
    if isinstance(value, list | tuple) and value and isinstance(value[0], Tensor):
        return type(value)([_on_device(each) for each in value])
    return value


def _is_cuda(device):
    return device is not None and (isinstance(device, int) or torch.device(device).type == "cuda")


def _check_devices(name, args, tensors):
    """CUDA takes CPU indices, and CPU scalars in most operations, and nothing else from the CPU."""
    hosts = [each for each in tensors if not each.is_cuda]
    if not hosts or name == "copy_":
        return
    if name in _SUBSCRIPTS:
        indices = list(_tensors([args[1]]))
        if args[0].is_cuda:
            mixed = name == "__setitem__" and indices and type(args[2]) is Tensor and args[2].dim()
        else:
            mixed = any(each.is_cuda and each.dim() for each in indices)
    else:
        in_place = (name.endswith("_") and not name.endswith("__")) or name.startswith("__i")
        mixed = any(each.dim() for each in hosts) or name in _NO_CPU_SCALARS or (in_place and not args[0].is_cuda)
    if mixed:
        CudaTensor.gpu.refuse(RuntimeError, f"Expected all tensors to be on the same device, in {name}")


def _check_types(name, tensors):
    wide = any(each.dtype in _WIDE_UNSIGNED for each in tensors) and name not in ("long", "to")
    if wide or (name in _MATMUL and not tensors[0].is_floating_point()):
        CudaTensor.gpu.refuse(RuntimeError, f'"{name}_cuda" not implemented for {tensors[0].dtype}')


def _to(self, *args, copy=False, **kwargs):
    if args and isinstance(args[0], Tensor):
        args = (args[0].device, args[0].dtype)
    device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
    here = type(self) is CudaTensor
    if not here and not _is_cuda(device):
        return _real_to(self, *args, copy=copy, **kwargs)
    if here and (device is None or _is_cuda(device)):
        return CudaTensor.__torch_function__(_real_to, (), (self, dtype or self.dtype), {"copy": copy})
    CudaTensor.gpu.operate()
    with _plain():
        moved = _real_to(self.as_subclass(Tensor), dtype=dtype or self.dtype, copy=True)
        return moved if here else _on_device(moved)


def _factory(real):
    def make(*args, **kwargs):
        if not _is_cuda(kwargs.get("device")):
            return real(*args, **kwargs)
        CudaTensor.gpu.operate()
        if kwargs.get("generator") is not None:
            CudaTensor.gpu.refuse(RuntimeError, "Expected a 'cuda' device type for generator but found 'cpu'")
        drawn = {"generator": torch.cuda.default_generators[0]} if real.__name__.startswith("rand") else {}
        return _on_device(real(*args, **{**kwargs, **drawn, "device": CPU}))

    return make


def _forget_cached_tensors():
    draws._exponential_table.cache_clear()
    sizes._tanh_table.cache_clear()


@contextmanager
def pretend_gpu():
    """Torch has one CUDA device, for the whole process, until this ends."""
    gpu, generator = Gpu(), torch.Generator()

    def call(answer):
        def function(*args, **kwargs):
            gpu.operate()
            return answer()

        return function

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CudaTensor, "gpu", gpu, raising=False)
        patch.setattr(Tensor, "to", _to)
        for name in _FACTORIES:
            patch.setattr(torch, name, _factory(getattr(torch, name)))
        cuda = {
            "is_available": lambda: True,
            "device_count": lambda: 1,
            "current_device": lambda: 0,
            "default_generators": (generator,),
            "get_rng_state": generator.get_state,
            "mem_get_info": call(lambda: (gpu.free, 80 << 30)),
            "max_memory_allocated": call(lambda: 1 << 20),
            **dict.fromkeys(("memory_allocated", "memory_reserved"), call(lambda: 0)),
            **dict.fromkeys(("init", "synchronize", "empty_cache", "reset_peak_memory_stats"), call(lambda: None)),
        }
        for name, value in cuda.items():
            patch.setattr(torch.cuda, name, value)
        _forget_cached_tensors()
        try:
            yield gpu
        finally:
            _forget_cached_tensors()
