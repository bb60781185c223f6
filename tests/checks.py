"""Grids and comparisons that several test files use."""

import numpy as np
import torch

from oslo_ext import Grid, choose_conv_kernel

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
