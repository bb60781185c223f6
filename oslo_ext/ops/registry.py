"""Makes a kernel into a torch op with derivatives, and calls it by the shortest sound way."""

from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..geometry.shared import alive
from ..torch_internals import allowing_one_level, is_watched, one_level_function

FLOATING = (torch.float64, torch.float32, torch.bfloat16, torch.float16)

Tensors = Sequence[Tensor | None]

_library = torch.library.Library("oslo_ext", "DEF")

# Forward mode has one level. A compiled graph enters it without telling these functions.
_unpack_dual = partial(forward_ad.unpack_dual, level=0)
_make_dual = partial(forward_ad.make_dual, level=0)

# For an op's name, the same function in torch's own ops, which ONNX can hold.
in_torch_ops: dict[str, Callable[..., Any]] = {}


class Op:
    """`class Name(Op, name=..., kernel=..., output=...)` defines torch.ops.oslo_ext.<name>.

    The kernel's annotations are the schema: tensors first, and then settings. `output` takes the
    same arguments, and only allocates. Call the op as `run(Name, ...)`.

    In `backward` and `jvp`, `ctx.saved_tensors` is what `saved` chose, and `ctx.settings` the
    settings. A gradient or tangent of None is zero, and at least one is not None.
    """

    name: ClassVar[str]
    kernel: ClassVar[Callable[..., Any]]
    tensor_count: ClassVar[int]
    overload: ClassVar[Any]
    record: ClassVar[Callable[..., Any]]  # (*arguments, a function of them) makes a graph node

    def __init_subclass__(
        cls, name: str = "", kernel: Callable[..., Any] | None = None, output: Any = None
    ) -> None:
        if kernel is None:
            return
        schema = torch.library.infer_schema(kernel, mutates_args=())
        _library.define(name + schema)
        cls.name, cls.kernel = name, staticmethod(kernel)
        cls.tensor_count = schema.partition("->")[0].count("Tensor")
        cls.overload = overload = getattr(torch.ops.oslo_ext, name).default
        cls.record = _autograd_function(cls)
        _library.impl(name, torch.no_grad()(kernel), "CompositeExplicitAutograd")
        _library.impl(name, partial(_at_autograd, cls), "Autograd", with_keyset=True)
        torch.library.register_fake(overload, torch.no_grad()(output), lib=_library)
        torch.library.register_vmap(overload, partial(_for_each_in_batch, overload), lib=_library)

    @staticmethod
    def saved(inputs: tuple[Any, ...], output: Any) -> Tensors:
        return ()

    @classmethod
    def backward(cls, ctx: Any, *grads: Any, **_: Any) -> Tensors:
        """The gradients of the leading inputs, from those of the outputs."""
        raise NotImplementedError(f"oslo_ext's {cls.name} has no derivative")

    @classmethod
    def jvp(cls, ctx: Any, *tangents: Any, **_: Any) -> Any:
        """The tangents of the outputs, from those of the input tensors."""
        raise NotImplementedError(f"oslo_ext's {cls.name} has no forward mode (jvp)")


class LinearOp(Op):
    """A linear map of one tensor. Its last setting chooses the adjoint."""

    @staticmethod
    def adjoint(*settings: Any) -> tuple[Any, ...]:
        return *settings[:-1], not settings[-1]

    @classmethod
    def backward(cls, ctx: Any, *grads: Any) -> Tensors:
        return [run(cls, *grads, *cls.adjoint(*ctx.settings))]

    @classmethod
    def jvp(cls, ctx: Any, *tangents: Any) -> Any:
        return run(cls, *tangents, *ctx.settings)


def factor_pairs(
    factors: Sequence[Tensor], first: Tensor | None, second: Tensor | None
) -> list[tuple[Tensor, Tensor]]:
    """The product rule: the pairs whose products add up to a product's tangent, given those of its
    two factors. There is always one pair, even if its product is zero."""
    pairs = [] if first is None else [(first, factors[1])]
    pairs += [] if second is None else [(factors[0], second)]
    return pairs or [(factors[0], torch.zeros_like(factors[1]))]


def _autograd_function(op: type[Op]) -> Any:
    count = op.tensor_count

    def forward(ctx: Any, *args: Any) -> Any:
        inputs = args[:-1]
        output = args[-1](*inputs)
        ctx.settings = settings = inputs[count:]
        # A key finds its object only while that lives, and the caller's may not.
        ctx.shared = [alive.get(key) for key in settings if type(key) is str]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*op.saved(inputs, output))
        return output

    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        known = op.backward(ctx, *grads) if any(grad is not None for grad in grads) else ()
        return *known, *[None] * (len(ctx.needs_input_grad) - len(known))

    return one_level_function(op.__name__, forward, backward)


def _needs_gradient(tensors: Tensors) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def _for_onnx(op: type[Op], args: tuple[Any, ...]) -> Any:
    if op.name not in in_torch_ops:
        raise NotImplementedError(f"oslo_ext's {op.name} cannot be exported to ONNX")
    return in_torch_ops[op.name](*args)


def _at_autograd(op: type[Op], keys: Any, *args: Any) -> Any:
    """What the dispatcher calls for derivatives: once, or once for each level of torch.func."""
    if torch.onnx.is_in_onnx_export():
        return _for_onnx(op, args)

    tensors, settings = args[: op.tensor_count], args[op.tensor_count :]
    duals = [
        (one, None) if one is None or one.is_inference() else _unpack_dual(one) for one in tensors
    ]
    primals, tangents = zip(*duals, strict=True)
    if has_tangent := any(tangent is not None for tangent in tangents):
        args = *primals, *settings

    output = op.overload.redispatch(keys.remove(keys.highestPriorityTypeId()), *args)
    if _needs_gradient(tensors):
        with allowing_one_level():
            output = op.record(*args, lambda *_: output)
    if not has_tangent:
        return output
    ctx = SimpleNamespace(saved_tensors=op.saved(args, output), settings=settings)
    moved = op.jvp(ctx, *tangents)
    if isinstance(output, Tensor):
        return _make_dual(output, moved)
    pairs = zip(output, moved, strict=True)
    return tuple(one if other is None else _make_dual(one, other) for one, other in pairs)


def _for_each_in_batch(overload: Any, info: Any, dims: tuple[Any, ...], *args: Any) -> Any:
    outputs = [
        overload(
            *[a if dim is None else a.select(dim, n) for a, dim in zip(args, dims, strict=True)]
        )
        for n in range(info.batch_size)
    ]
    if isinstance(outputs[0], Tensor):
        return torch.stack(outputs), 0
    return tuple(map(torch.stack, zip(*outputs, strict=True))), (0,) * len(outputs[0])


def is_plain_call(tensors: Tensors) -> bool:
    """True if an op on these tensors is only computed: nothing records or transforms it."""
    return not (torch.compiler.is_compiling() or _needs_gradient(tensors) or is_watched(tensors))


def run(op: type[Op], *args: Any) -> Any:
    """Autograd and the dispatcher each cost more than a small kernel, so they are left out where
    nothing needs them."""
    tensors = args[: op.tensor_count]
    if torch.compiler.is_dynamo_compiling():
        return op.overload(*args)
    if is_watched(tensors):  # under inference_mode, the dispatcher would skip `_at_autograd`
        return _for_onnx(op, args) if torch.onnx.is_in_onnx_export() else op.overload(*args)
    return op.record(*args, op.kernel) if _needs_gradient(tensors) else op.kernel(*args)
