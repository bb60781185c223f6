"""The bilateral filter, in the plane and on the sphere."""

import math
import operator

import torch
from torch import Tensor

from ..geometry.grid import Grid
from ..ops.bilateral import Bilateral
from ..ops.layout import as_signal
from ..ops.registry import FLOATING, is_plain_call, run
from .signals import batched, grid_of, shaped_like

Sigma = float | Tensor


def bilateral_filter(
    x: Tensor,
    kernel_size: int,
    sigma_space: Sigma,
    sigma_range: Sigma,
    *,
    guide: Tensor | None = None,
    mask: Tensor | None = None,
    window: str = "square",
) -> Tensor:
    """Replaces each pixel of (batch, channels, height, width) by a mean of its window, with weights
    exp(-distance² / (2 sigma_space²) - |difference|² / (2 sigma_range²)).

    Pixels that are masked out or not finite get no weight, and are returned as they are.

    Args:
        kernel_size: the window's width, an odd number.
        sigma_space, sigma_range: positive numbers, or one-element tensors, which get gradients.
        guide: the image whose differences count, with any number of channels. None is `x`.
        mask: true where a pixel is valid: (batch, 1, height, width), (batch, height, width) or
            (height, width).
        window: "square", or "disc" for dx² + dy² <= (kernel_size // 2)².
    """
    check_sigmas(sigma_space, sigma_range)
    return filter_plane(x, kernel_size, sigma_space, sigma_range, guide, mask, window)


def sphere_bilateral_filter(
    x: Tensor,
    radius: float,
    sigma_space: Sigma,
    sigma_range: Sigma,
    *,
    guide: Tensor | None = None,
    mask: Tensor | None = None,
    grid: Grid | None = None,
) -> Tensor:
    """`bilateral_filter` on (batch, channels, pixels). The window is every pixel whose centre lies
    within `radius`. That and `sigma_space` are great-circle distances, in mean pixel sizes."""
    check_sigmas(sigma_space, sigma_range)
    return filter_sphere(x, radius, sigma_space, sigma_range, guide, mask, grid)


def check_sigmas(sigma_space: Sigma, sigma_range: Sigma) -> None:
    for name, sigma in (("sigma_space", sigma_space), ("sigma_range", sigma_range)):
        if isinstance(sigma, Tensor):
            if sigma.numel() != 1:
                raise ValueError(f"{name} must be one number, not {tuple(sigma.shape)}")
            if torch.compiler.is_compiling() or (
                sigma.is_cuda and torch.cuda.is_current_stream_capturing()
            ):
                continue  # its value cannot be read here
            sigma = sigma.item()
        if not sigma > 0:
            raise ValueError(f"{name} must be positive, not {sigma}")


def check_window(kernel_size: int, window: str) -> None:
    if operator.index(kernel_size) < 1 or kernel_size % 2 == 0:
        raise ValueError(f"kernel_size must be odd and positive, not {kernel_size}")
    if window not in ("square", "disc"):
        raise ValueError(f'window must be "square" or "disc", not {window!r}')


def check_radius(radius: float) -> None:
    if not 0 <= radius < math.inf:
        raise ValueError(f"radius must be a finite number, zero or more, not {radius}")


def filter_plane(
    x: Tensor,
    kernel_size: int,
    sigma_space: Sigma,
    sigma_range: Sigma,
    guide: Tensor | None,
    mask: Tensor | None,
    window: str,
) -> Tensor:
    """`bilateral_filter` for sigmas known to be positive: checking a tensor waits for its GPU."""
    check_window(kernel_size, window)
    if not isinstance(x, Tensor) or x.dtype not in FLOATING:
        raise TypeError("expected a floating-point torch.Tensor: use torch.as_tensor(x).float()")
    if x.dim() not in (3, 4):
        raise ValueError(
            "an image is (batch, channels, height, width) or (channels, height, width), "
            f"not {tuple(x.shape)}"
        )
    image = x if x.dim() == 4 else x[None]
    guide, mask = _companions(image, guide, mask)
    out = _filter(
        image, guide, mask, sigma_space, sigma_range, kernel_size // 2, window == "square", ""
    )
    return out if x.dim() == 4 else out[0]


def filter_sphere(
    x: Tensor,
    radius: float,
    sigma_space: Sigma,
    sigma_range: Sigma,
    guide: Tensor | None,
    mask: Tensor | None,
    grid: Grid | None,
) -> Tensor:
    """`sphere_bilateral_filter` for sigmas known to be positive."""
    check_radius(radius)
    signal = batched(x)
    grid = grid_of(signal, grid)
    steps = (
        as_signal(t, t.shape[3]) if isinstance(t, Tensor) and t.dim() == 4 else t
        for t in (guide, mask)
    )
    guide, mask = _companions(signal, *steps)
    out = _filter(signal, guide, mask, sigma_space, sigma_range, radius, False, grid.key)
    return shaped_like(x, out)


def _companions(
    x: Tensor, guide: Tensor | None, mask: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    """The guide and the mask, checked, each with the batch and the pixels of `x`."""

    def fitted(name: str, given: Tensor, shaped: Tensor, channels: range) -> Tensor:
        if (
            shaped.shape[2:] != x.shape[2:]
            or shaped.shape[0] not in (1, x.shape[0])
            or shaped.shape[1] not in channels
        ):
            raise ValueError(
                f"a {name} of shape {tuple(given.shape)} does not fit an input of {tuple(x.shape)}"
            )
        if given.device != x.device:
            raise ValueError(f"the {name} is on {given.device}, but the input is on {x.device}")
        return shaped.expand(x.shape[0], *shaped.shape[1:])

    if guide is not None:
        if not isinstance(guide, Tensor) or guide.dtype not in FLOATING:
            raise TypeError("the guide must be a floating-point torch.Tensor")
        shaped = guide[None] if guide.dim() == x.dim() - 1 else guide
        guide = fitted("guide", guide, shaped, range(1, 2**30))
    if mask is not None:
        if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
            raise TypeError("the mask must be a torch.Tensor of bool, such as `depth > 0`")
        shaped = mask[None] if mask.dim() == x.dim() - 2 else mask
        shaped = shaped[:, None] if shaped.dim() == x.dim() - 1 else shaped
        mask = fitted("mask", mask, shaped, range(1, 2))
    return guide, mask


def _filter(
    x: Tensor,
    guide: Tensor | None,
    mask: Tensor | None,
    sigma_space: Sigma,
    sigma_range: Sigma,
    radius: float,
    square: bool,
    grid: str,
) -> Tensor:
    dtype = torch.promote_types(x.dtype, torch.float32)
    if isinstance(sigma_space, Tensor) or isinstance(sigma_range, Tensor):
        parts = [
            sigma.to(x.device, dtype).reshape(())
            if isinstance(sigma, Tensor)
            else x.new_full((), sigma, dtype=dtype)
            for sigma in (sigma_space, sigma_range)
        ]
        sigmas, numbers = torch.stack(parts), (1.0, 1.0)
    else:
        sigmas, numbers = None, (float(sigma_space), float(sigma_range))
    guide = None if guide is None else guide.to(dtype)
    # Under vmap, a tensor does not say whether it needs a gradient.
    for_gradients = torch.is_grad_enabled() and not is_plain_call((x, guide, sigmas))
    settings = (*numbers, float(radius), square, grid, for_gradients)
    out, _ = run(Bilateral, x.to(dtype), guide, mask, sigmas, *settings)
    return out.to(x.dtype)
