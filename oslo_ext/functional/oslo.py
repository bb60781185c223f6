"""OSLO's conventions: its weight layout, and patches of the NESTED sphere."""

from torch import Tensor

from ..geometry.faces import NEIGHBOUR_STEPS
from ..geometry.grid import Grid
from .signals import require_tensor

# Where each of OSLO's taps, the centre and then healpy's neighbours, lies in a flattened 3x3.
_SPOTS = [4, *(3 * (1 + dy) + 1 + dx for dx, dy in NEIGHBOUR_STEPS)]


def from_oslo_weight(weight: Tensor) -> Tensor:
    """(9, in_channels, out_channels) as SphereConv2d's (out_channels, in_channels, 3, 3)."""
    require_tensor(weight)
    if weight.dim() != 3 or len(weight) != 9:
        raise ValueError(f"an OSLO weight is (9, in_channels, out_channels): {tuple(weight.shape)}")
    in_window_order = weight[[_SPOTS.index(spot) for spot in range(9)]]
    return in_window_order.permute(2, 1, 0).unflatten(2, (3, 3)).contiguous()


def to_oslo_weight(weight: Tensor) -> Tensor:
    """The inverse of `from_oslo_weight`."""
    require_tensor(weight)
    if weight.shape[2:] != (3, 3):
        raise ValueError(f"expected (out_channels, in_channels, 3, 3), not {tuple(weight.shape)}")
    return weight.flatten(2).permute(2, 1, 0)[_SPOTS].contiguous()


def split_patches(x: Tensor, size: int) -> Tensor:
    """A whole NESTED sphere (B, C, N) as (B * patches, C, size**2); a view if it is pixel-major.

    Layers treat all patches alike, so `Grid.patch(nside, size, 0)` serves the whole batch.
    """
    require_tensor(x)
    if x.dim() != 3:
        raise ValueError(f"expected (batch, channels, pixels), not {tuple(x.shape)}")
    nside = Grid.whole(x.shape[2]).nside
    if size < 1 or nside % size:
        raise ValueError(f"a patch's size must be a power of two up to {nside}, not {size}")
    return x.mT.reshape(-1, size**2, x.shape[1]).mT


def join_patches(patches: Tensor, nside: int) -> Tensor:
    """The inverse of `split_patches`."""
    require_tensor(patches)
    npix = Grid(nside).npix
    if patches.dim() != 3 or npix % patches.shape[2] or len(patches) * patches.shape[2] % npix:
        raise ValueError(
            f"patches {tuple(patches.shape)} do not make whole spheres of nside {nside}"
        )
    return patches.mT.reshape(-1, npix, patches.shape[1]).mT
