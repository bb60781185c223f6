"""Trains a small U-Net on simulated sky maps with the galactic plane cut out, and plots the result.

Needs matplotlib. Writes masked_sky.png.
"""

import healpy
import matplotlib.pyplot as plt
import numpy as np
import torch
from torch import nn

from oslo_ext import Grid, SphereAvgPool2d, SphereConv2d, SphereUpsample

NSIDE, NOISE, WIDTH = 32, 0.7, 16
torch.manual_seed(0)
np.random.seed(0)  # healpy draws from NumPy's global generator

_, latitude = healpy.pix2ang(NSIDE, np.arange(12 * NSIDE**2), lonlat=True)
seen = np.flatnonzero(np.abs(latitude) > 15)
grid = Grid(NSIDE, "ring", pixels=seen)  # masked pixels cost nothing, and count as zero


def simulate(count: int) -> torch.Tensor:
    """(count, 1, pixels seen), with unit variance."""
    spectrum = (np.arange(3 * NSIDE) + 5.0) ** -3
    maps = np.stack([healpy.synfast(spectrum, NSIDE)[seen] for _ in range(count)])
    return torch.from_numpy(maps / maps.std()).float()[:, None]


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encode = nn.Sequential(SphereConv2d(1, WIDTH, grid=grid), nn.ReLU())
        self.coarse = nn.Sequential(
            SphereAvgPool2d(grid=grid),
            SphereConv2d(WIDTH, WIDTH, grid=grid.coarser()),
            nn.ReLU(),
            SphereUpsample(grid=grid),  # upsampling takes the grid of its result
        )
        self.decode = SphereConv2d(WIDTH, 1, grid=grid)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        features = self.encode(x)
        return self.decode(features + self.coarse(features))


model, maps = UNet(), simulate(65)
optimizer = torch.optim.Adam(model.parameters(), 3e-3)
for _ in range(300):
    clean = maps[torch.randint(1, len(maps), (4,))]  # map 0 is kept for the test
    optimizer.zero_grad()
    (model(clean + NOISE * torch.randn_like(clean)) - clean).square().mean().backward()
    optimizer.step()

truth = maps[0]
observed = truth + NOISE * torch.randn_like(truth)
panels = {"truth": truth, "observed": observed, "denoised": model(observed).detach()}
plt.figure(figsize=(13, 3.4))
for index, (name, values) in enumerate(panels.items()):
    title = f"{name}: RMS error {(values - truth).square().mean().sqrt():.2f}"
    sky = np.full(12 * NSIDE**2, healpy.UNSEEN)
    sky[seen] = values[0].numpy()
    healpy.mollview(sky, title=title, min=-3, max=3, sub=(1, 3, index + 1))
    print(title)
plt.savefig("masked_sky.png")
