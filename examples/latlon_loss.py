"""Trains a denoiser on the sphere for fields on a latitude-longitude grid, with the loss taken on
that grid. Every sample is turned at random on its way through the network."""

import torch
from torch import nn

from oslo_ext import Grid, LatLonToSphere, SphereConv2d, SphereToLatLon
from oslo_ext.functional import sphere_rotate

NOISE, WIDTH = 0.5, 16
torch.manual_seed(0)

lat, lon = torch.linspace(90, -90, 37), torch.arange(72) * 5.0  # as ERA5's, but 20 times coarser
to_sphere = LatLonToSphere(lat, lon, Grid(16), "conservative")
to_latlon = SphereToLatLon(Grid(16), lat, lon)
area = lat.deg2rad().cos().clamp(min=0)[:, None]


def simulate(count: int) -> torch.Tensor:
    """(count, 1, 37, 72): sums of plane waves, with unit variance."""
    north, east = torch.meshgrid(lat.deg2rad(), lon.deg2rad(), indexing="ij")
    rays = torch.stack([north.cos() * east.cos(), north.cos() * east.sin(), north.sin()], -1)
    phases = rays @ (4 * torch.randn(count, 1, 3, 32)) + 7 * torch.rand(count, 1, 1, 32)
    return phases.cos().sum(-1)[:, None] / 4


def error(field: torch.Tensor, truth: torch.Tensor) -> torch.Tensor:
    return ((field - truth).square() * area).mean() / area.mean()


model = nn.Sequential(
    SphereConv2d(1, WIDTH), nn.ReLU(), SphereConv2d(WIDTH, WIDTH), nn.ReLU(), SphereConv2d(WIDTH, 1)
)
optimizer, clean = torch.optim.Adam(model.parameters(), 3e-3), simulate(4)
for _ in range(300):
    turns = torch.linalg.qr(torch.randn(len(clean), 3, 3)).Q
    turns = turns * torch.randn(len(clean), 1, 3).sign()  # now uniform, and mirrored half the time
    signal = sphere_rotate(to_sphere(clean + NOISE * torch.randn_like(clean)), turns)
    optimizer.zero_grad()
    error(to_latlon(sphere_rotate(model(signal), turns.mT)), clean).backward()
    optimizer.step()

truth = simulate(8)
observed = truth + NOISE * torch.randn_like(truth)
with torch.no_grad():
    signal = to_sphere(observed)
    results = {
        "observed": observed,
        "regridded": to_latlon(signal),
        "denoised": to_latlon(model(signal)),
    }
for name, field in results.items():
    print(f"{name}: RMS error {error(field, truth).sqrt():.3f}")
