"""Trains a small planar network, swaps its nn.Conv2d for SphereConv2d, and runs it on a sphere."""

import healpy
import numpy as np
import torch
from torch import nn

from oslo_ext import Grid, SphereConv2d

NSIDE, NOISE = 32, 0.5
torch.manual_seed(0)
grid = Grid(NSIDE, "xy")  # the twelve faces, each row by row
face, x, y = (part.numpy() for part in grid.places())
directions = np.stack(healpy.pix2vec(NSIDE, healpy.xyf2pix(NSIDE, x, y, face)))


def skies(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Smooth random fields (count, 1, pixels), with and without noise."""
    waves = 4 * torch.randn(count, 8, 3) @ torch.from_numpy(directions).float()
    clean = (waves + 6.3 * torch.rand(count, 8, 1)).sin().sum(1, keepdim=True) / 2
    return clean + NOISE * torch.randn_like(clean), clean


def faces(x: torch.Tensor) -> torch.Tensor:
    return x.reshape(-1, 1, NSIDE, NSIDE)


planar = nn.Sequential(
    *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU()),
    *(nn.Conv2d(16, 16, 3, padding=1), nn.ReLU()),
    nn.Conv2d(16, 1, 3, padding=1),
)
optimizer = torch.optim.Adam(planar.parameters(), 3e-3)
for _ in range(300):
    noisy, clean = map(faces, skies(1))
    optimizer.zero_grad()
    (planar(noisy) - clean)[..., 3:-3, 3:-3].square().mean().backward()
    optimizer.step()

# The swap. The same weights now see across the seams between faces.
spherical = nn.Sequential(
    *(SphereConv2d.from_conv2d(m, grid=grid) if isinstance(m, nn.Conv2d) else m for m in planar)
)

noisy, clean = skies(16)
with torch.no_grad():
    for name, result in [
        ("noisy", noisy),
        ("nn.Conv2d", planar(faces(noisy))),
        ("SphereConv2d", spherical(noisy)),
    ]:
        errors = (faces(result) - faces(clean)).square()
        inside, edges = errors[..., 3:-3, 3:-3].mean().sqrt(), errors[..., [0, -1]].mean().sqrt()
        print(f"{name:>12}: RMS error {inside:.3f} inside the faces, {edges:.3f} at their edges")
