"""Grids and comparisons that several test files use."""

import numpy as np
import torch

from oslo_ext import Grid, choose_conv_kernel, to_sphere

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16]
TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-4, torch.bfloat16: 1e-2, torch.float16: 2e-3}


def ragged(nside, order="nested", share=0.6):
    """Scattered pixels in a scrambled order."""
    npix = 12 * nside**2
    return Grid(nside, order, np.random.default_rng(1).permutation(npix)[: int(npix * share)])


def conv_tolerance(device, dtype):
    tf32 = dtype == torch.float32 and choose_conv_kernel(device, dtype).kernel in ("mma", "hopper")
    return 2e-3 if tf32 else TOLERANCE[dtype]


def assert_matches(actual, expected, tolerance):
    """Every element is within `tolerance` of the largest expected value."""
    bound = tolerance * expected.abs().max().item()
    torch.testing.assert_close(actual.cpu().double(), expected.cpu().double(), rtol=0, atol=bound)


def assert_matches_with_gradients(function, reference, inputs, device, tolerance):
    """`function` on `device` against `reference` in float64, and likewise each gradient."""
    ours = [tensor.detach().to(device).requires_grad_() for tensor in inputs]
    exact = [tensor.detach().double().requires_grad_() for tensor in inputs]
    actual, expected = function(*ours), reference(*exact)
    assert actual.dtype == inputs[0].dtype
    assert_matches(actual, expected, tolerance)
    grad = torch.randn(expected.shape).to(actual.dtype)
    gradients = torch.autograd.grad(actual, ours, grad.to(device))
    for gradient, true in zip(
        gradients, torch.autograd.grad(expected, exact, grad.double()), strict=True
    ):
        assert_matches(gradient, true, tolerance)


def assert_same_with_gradients(outs, inputs, tolerance):
    """Two models' outputs match, and so do the gradients of each one's list of `inputs`."""
    assert_matches(*outs, tolerance)
    grad = torch.randn_like(outs[0])
    gradients = (torch.autograd.grad(*pair, grad) for pair in zip(outs, inputs, strict=True))
    for pair in zip(*gradients, strict=True):
        assert_matches(*pair, tolerance)


def on_a_patch(image):
    """(batch, channels, side, side) as (batch, channels, 1, pixels) in NESTED order."""
    if image.dim() != 4:
        return image
    _, x, y = Grid.patch(image.shape[3], image.shape[3], 0).places()
    return image[:, :, None, y, x]


def assert_same_on_a_patch(planar, side, tolerance):
    """`to_sphere(planar)` gives what `planar` gives for the same pixels, gradients too."""
    moved = to_sphere(planar, Grid.patch(2 * side, side, 5))
    image = torch.randn(2, 3, side, side, dtype=next(planar.parameters()).dtype).requires_grad_()
    outs = moved(on_a_patch(image)), on_a_patch(planar(image))
    inputs = [[image, *model.parameters()] for model in (moved, planar)]
    assert_same_with_gradients(outs, inputs, tolerance)
