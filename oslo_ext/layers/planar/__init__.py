"""Runs a planar network on the sphere.

While a method of one of its modules runs, a torch function mode sees every call into torch. It
hands windows to `moves`, and has `refusals` check the rest. nn.Conv2d itself calls F.conv2d, so
modules and functional calls are one case, and no module needs replacing.
"""

import copy
import inspect
from collections.abc import Callable
from functools import cache, partial, update_wrapper
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ...geometry.grid import Grid
from ...torch_internals import autograd_scope, constant_while_compiling, function_modes
from . import refusals
from .moves import MOVES
from .pointwise import POINTWISE
from .scales import Scales

Model = TypeVar("Model", bound=nn.Module)


def to_sphere(model: Model, grid: Grid | None = None) -> Model:
    """A copy of a planar network that takes (batch, channels, 1, pixels) in place of images.

    It has the same classes and state dict. Its convolutions, pooling, upsampling and pixel-shuffle
    run on the sphere. A call that depends on rows or columns in another way raises a ValueError
    that names it.

    Args:
        grid: that of the input. By default it is the whole sphere in NESTED order, at any nside.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    scales, moved = Scales(grid), copy.deepcopy(model)
    for path, module in moved.named_modules():
        label = f"{path or 'the model'} ({type(module).__name__})"
        if isinstance(module, torch.jit.ScriptModule):
            raise ValueError(f"to_sphere cannot see into {label}: pass it before it is scripted")
        for name in _method_names(type(module)):  # type: ignore[arg-type]
            method = getattr(module, name)
            if isinstance(method, partial) and method.func is _call:  # it was moved before
                method = method.args[-1]
            vars(module)[name] = update_wrapper(partial(_call, scales, label, method), method)
        if isinstance(module, torch.fx.GraphModule):
            # Its own way of copying would make it planar again.
            module.__class__ = nn.Module  # type: ignore[assignment]
    return moved


@cache
def _method_names(kind: type) -> list[str]:
    """`forward`, and what else the model's author wrote, such as timm's `forward_features`."""
    written = {
        name
        for base in kind.__mro__
        if not base.__module__.startswith("torch.")
        for name in vars(base)
        if inspect.isfunction(inspect.getattr_static(kind, name))
    }
    return ["forward", *(n for n in written if not hasattr(nn.Module, n) and n[:2] != "__")]


def _call(scales: Scales, label: str, method: Callable[..., Any], /, *args: Any, **kw: Any) -> Any:
    """Every module can start the mode, since users and checkpointing call submodules directly."""
    for mode in function_modes():
        if isinstance(mode, _OnSphere):
            return mode.call(label, method, args, kw)
    if torch.compiler.is_compiling():
        _show_padding_to_modes()
    mode = _OnSphere(scales, label)
    refusals.forget_signals()
    for given in (*args, *kw.values()):
        refusals.note_signal(scales, given)
    with mode:
        result = mode.call(label, method, args, kw)
    refusals.check_result(label, result)
    return result


@constant_while_compiling
def _name_if_spatial(func: Any) -> str | None:
    """None for most calls, which are the same wherever a pixel lies."""
    if getattr(func, "namespace", None) == "oslo_ext":
        return None
    name = func.__name__.partition(".")[0]  # torch.ops adds the overload
    return name if name in MOVES or name in POINTWISE or refusals.needs_checking(name) else None


@constant_while_compiling
def _show_padding_to_modes() -> None:
    """The compiler would trace into F.pad, and arrive at a function that it hides from modes."""
    torch.compiler.allow_in_graph(functional.pad)


class _OnSphere(TorchFunctionMode):
    def __init__(self, scales: Scales, label: str) -> None:
        super().__init__()
        self.scales = scales
        # These two are of the innermost method that is running, and not followed when compiling.
        self.label = label
        self.scope: object = None

    def call(self, label: str, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return method(*args, **kwargs)
        outer = self.label, self.scope
        self.label, self.scope = label, autograd_scope()
        try:
            return method(*args, **kwargs)
        except (AssertionError, RuntimeError) as error:  # the model's own checks, or a reshape
            if not hasattr(error, "__notes__"):
                error.add_note(f"This arose in {label}, where to_sphere's images are 1 x pixels.")
            raise
        finally:
            self.label, self.scope = outer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = _name_if_spatial(func), kwargs or {}
        if name is None:
            return func(*args, **kwargs)
        try:
            result = self._moved(func, name, args, kwargs)
        except ValueError as error:
            message = f"to_sphere cannot move {name} in {self.label}: {error.args[0]}"
            raise ValueError(message) from None
        result = func(*args, **kwargs) if result is None else result
        if name in MOVES:
            refusals.note_signal(self.scales, result)
        return result

    def _moved(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """The call's result, or None if torch should compute it."""
        if name not in MOVES and name not in POINTWISE:
            return refusals.check_call(self.scales, func, name, args, kwargs)
        # In a checkpointed function or an autograd.Function, what is run again for the backward
        # pass is spherical only if a module's method starts the mode again.
        is_safe = torch.compiler.is_compiling() or self.scope in (None, autograd_scope())
        result = MOVES[name](self.scales, *args, **kwargs) if name in MOVES else None
        if result is not None and not is_safe:
            raise ValueError(
                "the backward pass would take it for planar: call it from a method of a module"
            )
        if result is None and name in POINTWISE and is_safe:
            return POINTWISE[name](self.scales, *args, **kwargs)
        return result
