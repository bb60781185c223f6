"""The small network that reads, from patches of a photo, the sigma that will denoise it best."""

import math
from functools import cache
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from .stored import StoredModel

PATCH = 16  # pixels a side: 2 x 2 of a JPEG's blocks
TO_YCBCR = ((0.299, 0.587, 0.114), (-0.168736, -0.331264, 0.5), (0.5, -0.418688, -0.081312))
_RADII = (0.5, 1.5, 2.5, 4, 6, 8, 10.5, 13, 16, 23)  # between bands of a patch's frequencies
_FINEST = len(_RADII) - 2
_FEATURES = 63


class NoiseMeter(StoredModel):
    """Judges each patch, takes several weighted means of its judgements, and combines those."""

    stored_as = "noise_meter"

    def __init__(self, width: int = 48, means: int = 4) -> None:
        super().__init__()
        self.config = {"width": width, "means": means}
        self.each = nn.Sequential(
            nn.Linear(_FEATURES, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU()
        )
        self.weights = nn.Linear(width, means)
        self.values = nn.Linear(width + _FEATURES, width)
        self.verdict = nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, 1))

    def forward(self, features: Tensor) -> Tensor:
        """log(sigma / unit) for each photo, from (photos, patches, features) of `described`."""
        hidden = self.each(features)
        weights = (4 * self.weights(hidden)).softmax(1)[..., None]
        values = self.values(torch.cat([hidden, features], 2)).unflatten(2, (weights.shape[2], -1))
        return self.verdict((weights * values).sum(1).flatten(1))[:, 0]


@cache
def dct_matrix(size: int, device: torch.device) -> Tensor:
    """The orthonormal DCT-II: one row for each frequency."""
    index = torch.arange(size, dtype=torch.float64, device="cpu")
    matrix = torch.cos(math.pi * index[:, None] * (index + 0.5) / size)
    return (matrix / matrix.norm(dim=1, keepdim=True)).to(device, torch.float32)


def spectra(squares: Tensor) -> Tensor:
    dct = dct_matrix(squares.shape[-1], squares.device)
    return dct @ squares @ dct.T


def described(patches: Tensor) -> tuple[Tensor, Tensor]:
    """(patches, features) that no gain or offset changes, and the unit that they are in, which is
    the level of the finest detail. `patches` is (patches, 1 or 3, PATCH, PATCH)."""
    colours, bands, block_bands = _tables(patches.device)
    centred = patches - patches.mean((0, 2, 3), keepdim=True)
    scale = centred.abs().amax().clamp(min=1e-30)  # keeps squares within float32
    planes = (colours @ (centred / scale).expand(-1, 3, -1, -1).flatten(2)).unflatten(
        2, (PATCH, -1)
    )
    sizes = spectra(planes).abs_().flatten(2)
    power, size = sizes.square() @ bands, sizes @ bands
    contrast = planes.square().mean()
    unit = power[..., _FINEST].mean(1).kthvalue(len(planes) // 4 + 1).values + 1e-12 * contrast
    unit = unit.clamp(min=1e-30)

    def level(power: Tensor) -> Tensor:
        return (power / unit + 1e-6).log() / 4

    def luma_and_colour(values: Tensor) -> Tensor:
        return torch.cat([values[:, 0], values[:, 1:].mean(1)], 1)

    # JPEG empties the spectra of its own four blocks, and not that of the square between them.
    squares = planes[:, 0].unfold(1, 8, 4).unfold(2, 8, 4).flatten(1, 2)[:, ::2]
    blocks = level((spectra(squares).abs_().sqrt_().flatten(2) @ block_bands) ** 4)
    between, own = blocks[:, 2], torch.cat([blocks[:, :2], blocks[:, 3:]], 1)
    levels = level(luma_and_colour(power))
    alone = [
        (patches.diff() == 0).float().mean((1, 2, 3)) * 2,
        planes[:, 0].mean((1, 2)) / (contrast + unit).sqrt() / 2,
        level(contrast).expand(len(planes)) - 2,
    ]
    sparsity = 4 * (level(luma_and_colour(size) ** 2) - levels) + 0.5
    jpeg = [own.mean(1), own.amin(1), own.amax(1), 2 * (between - own.mean(1))]
    return torch.cat([levels, sparsity, *jpeg, torch.stack(alone, 1)], 1), scale * unit.sqrt()


@cache
def _tables(device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """The colours' matrix, and those that average a patch's and a block's spectrum in bands."""
    with torch.device("cpu"), torch.inference_mode(False):
        down, across = torch.cartesian_prod(*[torch.arange(PATCH)] * 2).float().T
        radius = torch.hypot(down, across)
        bands = [(low <= radius) & (radius < high) for low, high in pairwise(_RADII)]
        wedges = down > 2 * across, across > 2 * down, (down <= 2 * across) & (across <= 2 * down)
        bands += [wedge & (radius >= 3) & (radius < 12) for wedge in wedges]
        diagonal = (down + across)[(down < 8) & (across < 8)]
        blocks = [(low <= diagonal) & (diagonal < high) for low, high in ((1, 3), (3, 7), (7, 15))]
        means = [functional.normalize(torch.stack(b, 1).float(), 1, 0) for b in (bands, blocks)]
        colours = functional.normalize(torch.tensor(TO_YCBCR, dtype=torch.float32))
        return colours.to(device), means[0].to(device), means[1].to(device)
