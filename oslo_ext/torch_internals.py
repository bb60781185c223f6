"""Every use of a private name of torch's. Each has a public substitute, slower but right, for a
release that lacks the name; only torch.func's gradients and to_sphere cannot do without theirs."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import reduce
from operator import attrgetter, or_
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad, profiler
from torch.overrides import has_torch_function

F = TypeVar("F", bound=Callable[..., Any])

# The dispatch keys of ordinary tensors in ordinary code. Our ops fall through all of them.
_ORDINARY_KEYS = (
    "CPU CUDA AutogradCPU AutogradCUDA AutocastCPU AutocastCUDA ADInplaceOrView BackendSelect"
)


def _private(path: str, substitute: Any) -> Any:
    try:
        return attrgetter(path)(torch)
    except AttributeError:
        return substitute


def _quick_is_watched() -> Callable[[Sequence[Tensor | None]], bool]:
    keys_of, thread_keys = torch._C._dispatch_keys, torch._C._dispatch_tls_local_include_set
    names = (getattr(torch._C.DispatchKey, name) for name in _ORDINARY_KEYS.split())
    others = ~reduce(or_, (torch._C.DispatchKeySet(name).raw_repr() for name in names))

    def is_watched(tensors: Sequence[Tensor | None]) -> bool:
        keys = thread_keys().raw_repr()
        for tensor in tensors:
            if tensor is not None:
                keys |= keys_of(tensor).raw_repr()
        return bool(
            keys & others
            or forward_ad._current_level >= 0
            or profiler._is_profiler_enabled
            or has_torch_function(tensors)
        )

    is_watched([torch.empty(0, device="cpu")])  # meets every name now
    return is_watched


# True if a mode, a transform, forward mode, a tracer, a profiler or one of these tensors must see
# an op on them. If not, the op can go straight to its kernel.
is_watched: Callable[[Sequence[Tensor | None]], bool]
try:
    is_watched = _quick_is_watched()
except (AttributeError, TypeError):
    is_watched = lambda tensors: True  # noqa: E731

# The address of the current stream on the GPU of this index.
current_stream: Callable[[int], int] = _private(
    "_C._cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)


# Inside torch.func, the dispatcher asks for an op's derivative once for each level of transforms.
allowing_one_level = _private("_functorch.utils.enable_single_level_autograd_function", nullcontext)


def one_level_function(name: str, forward: Any, backward: Any) -> Callable[..., Any]:
    """An autograd.Function's `apply`, less its own way through the levels of torch.func and the
    cost of that."""
    base = _private("autograd.function._SingleLevelFunction", torch.autograd.Function)
    key = _private("autograd.Function._compiled_autograd_key", None)
    methods = {"forward": forward, "backward": backward, "_compiled_autograd_key": key}
    function: Any = type(name, (base,), {n: staticmethod(one) for n, one in methods.items()})
    return function.apply


def has_hooks(module: nn.Module) -> bool:
    """True if calling `module` might run more than its `forward`."""
    try:
        return bool(
            nn.modules.module._has_any_global_hook()
            or module._forward_hooks
            or module._forward_pre_hooks
            or module._backward_hooks
            or module._backward_pre_hooks
        )
    except AttributeError:
        return True


def for_each(method: str, tensors: Sequence[Tensor], others: Sequence[Tensor] | Tensor) -> None:
    """Calls an in-place `method` of each tensor with its own other, or one for all. A GPU does
    that in one launch."""

    def one_by_one(tensors: Sequence[Tensor], others: Sequence[Tensor] | Tensor) -> None:
        for index, tensor in enumerate(tensors):
            getattr(tensor, method)(others if isinstance(others, Tensor) else others[index])

    _private(f"_foreach_{method}", one_by_one)(tensors, others)


def constant_while_compiling(function: F) -> F:
    """torch.compiler.assume_constant_result, less the second that importing the compiler takes:
    it runs the function while it traces, and puts nothing in the graph."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def function_modes() -> list[Any]:
    """The torch function modes that are active."""
    return torch.overrides._get_current_function_mode_stack()


def autograd_scope() -> object:
    """A value that changes on entering a checkpoint, or the forward of an autograd.Function."""
    return torch._C._autograd._top_saved_tensors_default_hooks(
        True
    ), torch._C._is_fwd_grad_enabled()


def aten_arguments(name: str) -> list[list[Any]]:
    """The arguments of each overload of the ATen operator of this name, if there is one."""
    schemas = torch._C._jit_get_schemas_for_operator(f"aten::{name}")
    return [schema.arguments for schema in schemas]
