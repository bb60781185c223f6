"""Registers kernels with torch, and calls them through autograd only when that is needed."""

from collections.abc import Callable
from functools import partial, reduce
from operator import or_
from typing import Any

import torch
from torch._functorch.utils import unwrap_dead_wrappers
from torch.autograd import forward_ad, profiler

from ..geometry.subset import Subset
from .native import PLAIN_TYPES

FLOATING = (torch.float64, torch.float32, torch.bfloat16, torch.float16)

_library = torch.library.Library("oslo_ext", "DEF")

# The dispatch keys of ordinary tensors in ordinary code. Our ops fall through all of them.
_ORDINARY_KEYS = (
    "CPU CUDA AutogradCPU AutogradCUDA AutocastCPU AutocastCUDA ADInplaceOrView BackendSelect"
)
_OTHER_KEYS = ~reduce(
    or_,
    (
        torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key)).raw_repr()
        for key in _ORDINARY_KEYS.split()
    ),
)


def _needs_dispatcher(args: tuple[Any, ...]) -> bool:
    """True if a mode, a transform, a tracer, a profiler or a special tensor must see the call."""
    keys = torch._C._dispatch_tls_local_include_set().raw_repr()
    for arg in args:
        if type(arg) not in PLAIN_TYPES and isinstance(arg, torch.Tensor):
            keys |= torch._C._dispatch_keys(arg).raw_repr()
    return bool(
        keys & _OTHER_KEYS or torch._C._has_torch_function(args) or profiler._is_profiler_enabled
    )


def define_op(name: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Defines torch.ops.oslo_ext.<name> from `kernel`'s annotations; `fake` allocates outputs."""
    _library.define(name + torch.library.infer_schema(kernel, mutates_args=()))
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"oslo_ext::{name}", fake, lib=_library)
    overload = getattr(torch.ops.oslo_ext, name).default
    torch.library.register_vmap(overload, partial(_for_each_in_batch, overload), lib=_library)

    def below_autograd(*args: Any) -> Any:
        if torch.compiler.is_compiling():
            return overload(*args)
        # The way through the dispatcher and back to Python takes nearly as long as `kernel` does.
        function = overload if _needs_dispatcher(args) else kernel
        with torch._C._AutoDispatchBelowAutograd():
            return function(*args)

    return below_autograd


def _for_each_in_batch(overload: Any, info: Any, dims: tuple[Any, ...], *args: Any) -> Any:
    outputs = [
        overload(
            *[a if dim is None else a.select(dim, n) for a, dim in zip(args, dims, strict=True)]
        )
        for n in range(info.batch_size)
    ]
    if isinstance(outputs[0], torch.Tensor):
        return torch.stack(outputs), 0
    return tuple(map(torch.stack, zip(*outputs, strict=True))), (0,) * len(outputs[0])


class Op(torch.autograd.Function):
    """An autograd function whose `forward` takes no context. Call it as `run(Subclass, ...)`."""

    generate_vmap_rule = True


def _needs_gradient(args: tuple[Any, ...]) -> bool:
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*args)


def attach_derivative(name: str, op: type[Op]) -> None:
    """Makes torch.ops.oslo_ext.<name> itself differentiable, as exported programs call it."""
    overload = getattr(torch.ops.oslo_ext, name).default

    def differentiable(*args: Any) -> Any:
        has_tangent = forward_ad._current_level >= 0 and any(
            isinstance(arg, torch.Tensor) and forward_ad.unpack_dual(arg).tangent is not None
            for arg in args
        )
        if has_tangent or _needs_gradient(args):
            return op.apply(*args)
        with torch._C._AutoDispatchBelowAutograd():
            return overload(*args)

    _library.impl(name, differentiable, "Autograd")


def run(op: type[Op], *args: Any) -> Any:
    """`op.apply(*args)`, less its overhead, which is several times a small kernel's."""
    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
        return op.apply(*args)
    if _needs_gradient(args) or forward_ad._current_level >= 0:
        # What `apply` does, but for binding default arguments through `inspect`.
        return super(torch.autograd.Function, op).apply(*unwrap_dead_wrappers(args))  # type: ignore[misc]
    return op.forward(*args)


def keep_grids(ctx: Any, *keys: str) -> None:
    """A key finds part of the sky only while a Grid of it lives, and the caller's may not."""
    if not torch.compiler.is_compiling():
        ctx.grids = [Subset.alive.get(key) for key in keys if key.count(":") > 1]
