"""The bilateral filter on float32 or float64 images, and its gradients."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from . import native
from .registry import Op, attach_derivative, define_op


def _outputs(x: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    for_gradients = rest[-1]
    return torch.empty_like(x), x.new_empty(x.shape[0], int(for_gradients), *x.shape[2:])


def _kernel(
    x: Tensor,
    guide: Tensor | None,
    mask: Tensor | None,
    places: Tensor | None,
    sigmas: Tensor | None,
    sigma_space: float,
    sigma_range: float,
    reach: int,
    radius_squared: float,
    pixel_angle: float,
    for_gradients: bool,
) -> tuple[Tensor, Tensor]:
    out, total = _outputs(x, for_gradients)
    if out.numel():
        images = (x, guide, mask, places, sigmas)
        numbers = (sigma_space, sigma_range, reach, radius_squared, pixel_angle)
        kept = total if for_gradients else None
        native.launch("bilateral", *images, *numbers, out, kept, None, None, None, None)
    return out, total


def _gradient_outputs(x: Tensor, guide: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    grad_guide = x.new_empty(0) if guide is None else torch.empty_like(guide)
    return torch.empty_like(x), grad_guide, x.new_empty(x.shape[0], 2, *x.shape[2:])


def _gradient_kernel(
    x: Tensor,
    guide: Tensor | None,
    mask: Tensor | None,
    places: Tensor | None,
    sigmas: Tensor | None,
    sigma_space: float,
    sigma_range: float,
    reach: int,
    radius_squared: float,
    pixel_angle: float,
    out: Tensor,
    total: Tensor,
    grad: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    grad_x, grad_guide, shares = _gradient_outputs(x, guide)
    if x.numel():
        images = (x, guide, mask, places, sigmas)
        numbers = (sigma_space, sigma_range, reach, radius_squared, pixel_angle)
        gradients = (grad, grad_x, None if guide is None else grad_guide, shares)
        native.launch("bilateral", *images, *numbers, out, total, *gradients)
        return grad_x, grad_guide, shares
    return grad_x, grad_guide.zero_(), shares.zero_()


_bilateral = define_op("bilateral", _kernel, _outputs)
_gradients = define_op("bilateral_gradients", _gradient_kernel, _gradient_outputs)


class Bilateral(Op):
    """Returns the filtered `x` and, `for_gradients`, each pixel's sum of weights.

    `sigmas` holds both sigmas on the device, and replaces the two numbers. The window is the pixels
    at most `reach` rows and columns away whose squared distance is at most `radius_squared`. With
    `places`, distance is the arc between them on a sphere of radius 1 / `pixel_angle`.
    """

    @staticmethod
    def forward(
        x: Tensor,
        guide: Tensor | None,
        mask: Tensor | None,
        places: Tensor | None,
        sigmas: Tensor | None,
        sigma_space: float,
        sigma_range: float,
        reach: int,
        radius_squared: float,
        pixel_angle: float,
        for_gradients: bool,
    ) -> tuple[Tensor, Tensor]:
        numbers = (sigma_space, sigma_range, reach, radius_squared, pixel_angle)
        return _bilateral(x, guide, mask, places, sigmas, *numbers, for_gradients)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.numbers = inputs[5:10]
        ctx.mark_non_differentiable(output[1])
        ctx.save_for_backward(*inputs[:5], *output)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, out, total = ctx.saved_tensors
        grad_x, grad_guide, shares = _gradients(*inputs, *ctx.numbers, out, total, grad)
        wants_guide, wants_sigmas = ctx.needs_input_grad[1], ctx.needs_input_grad[4]
        grad_sigmas = shares.sum((0, 2, 3)) if wants_sigmas else None
        return grad_x, grad_guide if wants_guide else None, None, None, grad_sigmas, *[None] * 6


attach_derivative("bilateral", Bilateral)
