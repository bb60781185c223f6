"""Registers kernels with torch, and calls them through autograd only when that is needed."""

from collections.abc import Callable
from typing import Any

import torch
from torch._functorch.utils import unwrap_dead_wrappers
from torch.autograd import forward_ad

from ..geometry.subset import Subset

FLOATING = (torch.float64, torch.float32, torch.bfloat16, torch.float16)

_library = torch.library.Library("oslo_ext", "DEF")


def define_op(name: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Defines torch.ops.oslo_ext.<name> from `kernel`'s annotations; `fake` allocates outputs."""
    _library.define(name + torch.library.infer_schema(kernel, mutates_args=()))
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"oslo_ext::{name}", fake, lib=_library)
    return getattr(torch.ops.oslo_ext, name).default


class Op(torch.autograd.Function):
    """An autograd function whose `forward` takes no context. Call it as `run(Subclass, ...)`."""

    generate_vmap_rule = True


def run(op: type[Op], *args: Any) -> Any:
    """`op.apply(*args)`, less its overhead, which is several times a small kernel's."""
    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
        return op.apply(*args)
    if torch.is_grad_enabled() or forward_ad._current_level >= 0:
        # What `apply` does, but for binding default arguments through `inspect`.
        return super(torch.autograd.Function, op).apply(*unwrap_dead_wrappers(args))  # type: ignore[misc]
    return op.forward(*args)


def keep_grids(ctx: Any, *keys: str) -> None:
    """A key finds part of the sky only while a Grid of it lives, and the caller's may not."""
    if not torch.compiler.is_compiling():
        ctx.grids = [Subset.alive.get(key) for key in keys]
