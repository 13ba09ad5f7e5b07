"""A pretend accelerator named `sim`. It computes on the CPU, but is as strict about placement as CUDA and MPS.

These raise: an operation on tensors of two devices, `.numpy()`, a CPU generator, and float64.
Importing this module registers the device for good, so only a process of its own may import it.
"""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
CPU = torch.device("cpu")
MAY_CROSS = (aten.copy_, aten._has_compatible_shallow_copy_type)
TAKE_CPU_INDICES = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
FACTORIES = (
    aten.empty.memory_format,
    aten.empty_strided.default,
    aten.arange.default,
    aten.arange.start,
    aten.arange.start_step,
    aten.eye.default,
)
used: set[torch.device] = set()
"""The devices that have computed anything."""
WAITING = (aten._local_scalar_dense, aten.nonzero, aten.equal, aten.is_nonzero, aten.item)
waits: list[str] = []
"""Each transfer between the CPU and a device, and each question whose answer the CPU has to wait for."""


class Placed(torch.Tensor):
    """A CPU tensor that claims to be elsewhere."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values, device):
        if values.dtype == torch.float64:
            raise TypeError("The device has no float64.")
        layout = values.shape, values.stride(), values.storage_offset()
        placed = cls._make_wrapper_subclass(cls, *layout, dtype=values.dtype, device=f"sim:{device.index or 0}")
        placed.held = values
        return placed

    def __repr__(self):
        return f"{self.held!r} on {self.device}"

    @property
    def data(self):
        return torch.Tensor.data.__get__(self)

    @data.setter
    def data(self, other):
        torch.Tensor.data.__set__(self, other)
        self.held = other.held

    def tolist(self):
        waits.append("tolist")
        return self.held.tolist()

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        options = dict(kwargs or {})
        source = _common_device(op, args, options)
        if op.overloadpacket is aten.to:
            return op.decompose(*args, **options)
        if options.get("generator") is not None:
            raise RuntimeError(f"{op} got a CPU generator and a tensor on {source}.")
        if op is aten._to_copy.default and options.get("dtype") == torch.float64:
            raise TypeError("The device casts before it copies, and has no float64.")
        used.add(source)
        target = options.get("device") or source
        takes_cpu_data = any(type(leaf) is torch.Tensor and leaf.ndim for leaf in tree_leaves(args))
        if op.overloadpacket in WAITING or target.type == "cpu" or takes_cpu_data:
            waits.append(str(op))
        if options.get("device"):
            options["device"] = CPU
        plain_args, plain_options = tree_map_only(Placed, lambda tensor: tensor.held, (args, options))
        result = op(*plain_args, **plain_options)
        if op._schema.is_mutable and op._schema.returns:
            return options.get("out", args[0])
        if target.type == "cpu":
            return result
        # A view is an inference tensor only if its base is.
        with torch.inference_mode(args[0].is_inference() if op.is_view else torch.is_inference_mode_enabled()):
            return tree_map_only(torch.Tensor, lambda tensor: Placed(tensor, target), result)


def _common_device(op, args, options):
    """Scalars on the CPU go with any device, and so do indices."""
    tensors = [leaf for leaf in tree_leaves((args, options)) if isinstance(leaf, torch.Tensor)]
    indices = {id(index) for index in args[1]} if op.overloadpacket in TAKE_CPU_INDICES else set()
    devices = {t.device for t in tensors if isinstance(t, Placed) or (t.ndim and id(t) not in indices)}
    if len(devices) > 1 and op.overloadpacket not in MAY_CROSS:
        raise RuntimeError(f"{op} got tensors on several devices: {sorted(map(str, devices))}")
    return next(tensor.device for tensor in tensors if isinstance(tensor, Placed))


def _in_this_thread(grad):
    """Autograd keeps a thread for the first pretend device only."""

    def run(*args, **options):
        with torch.autograd.set_multithreading_enabled(False):
            return grad(*args, **options)

    return run


def _make_with(op):
    return lambda *args, device, **options: Placed(op(*args, **options), device)


def _copy_in(source, target, non_blocking=False):
    waits.append("copy")
    target.held.copy_(source)
    return target


_setup_privateuseone_for_python_backend("sim")
torch.autograd.grad = _in_this_thread(torch.autograd.grad)
torch.accelerator.empty_cache = lambda: None
torch.sim.get_rng_state = lambda device=None: torch.get_rng_state()
torch.sim.set_rng_state = lambda state, device=None: None
_kernels = torch.library.Library("aten", "IMPL")
_kernels.impl("_copy_from", _copy_in, "PrivateUse1")
for _factory in FACTORIES:
    _kernels.impl(_factory, _make_with(_factory), "PrivateUse1")
