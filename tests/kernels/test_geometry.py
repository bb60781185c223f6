"""Grids, and the plans that are built from them."""

import gc
import pickle

import healpy
import numpy as np
import pytest
import torch
from checks import assert_matches, ragged

from oslo_ext import Grid, reference
from oslo_ext.functional import sphere_conv2d
from oslo_ext.geometry.faces import NEIGHBOUR_STEPS, locate, pixel_numbers
from oslo_ext.ops import tables


@pytest.mark.parametrize("nside", [1, 2, 3, 8, 24])
def test_locate_finds_healpys_neighbours(nside):
    face, x, y = Grid(nside, "ring").places()
    expected = healpy.get_all_neighbours(nside, np.arange(12 * nside**2))
    missing = turned = 0
    for (dx, dy), neighbours in zip(NEIGHBOUR_STEPS, expected, strict=True):
        (to, to_x, to_y), turns = locate(nside, face, x + dx, y + dy)
        found = pixel_numbers(nside, "ring", to.clamp(min=0), to_x, to_y).where(to >= 0, -1)
        assert found.tolist() == neighbours.tolist()
        missing, turned = missing + (to < 0).sum(), turned + (turns & (to >= 0)).sum()
    assert (missing, turned) == (24, 48 * nside - 24)


@pytest.mark.parametrize("seed", range(12))
def test_random_parts_of_the_sky(seed):
    random = np.random.default_rng(seed)
    order = ["nested", "ring", "xy"][seed % 3]
    nside = int(2 ** random.integers(1, 7) if order == "nested" else 2 * random.integers(1, 24))
    disc = healpy.query_disc(
        nside, random.normal(size=3), random.uniform(0.9, 2), nest=order == "nested"
    )
    grid, stride = Grid(nside, order, random.permutation(disc)), 1 + seed % 2
    x = torch.randn(1, 2, grid.npix, dtype=torch.float64, requires_grad=True)
    weight = torch.randn(2, 2, 3, 3, dtype=torch.float64)
    ours, exact = (
        conv(x, weight, None, stride, grid) for conv in (sphere_conv2d, reference.sphere_conv2d)
    )
    assert_matches(ours, exact, 1e-12)
    assert_matches(*(torch.autograd.grad(out, x, exact)[0] for out in (ours, exact)), 1e-12)


def test_parents_and_children_of_a_part():
    grid = Grid(4, pixels=[17, 3, 16, 100])
    assert grid.coarser().pixels.tolist() == [0, 4, 25]
    assert Grid(2, pixels=[5, 1]).finer().pixels.tolist() == [4, 5, 6, 7, 20, 21, 22, 23]
    assert Grid.patch(16, 4, 7).coarser() == Grid.patch(8, 2, 7)
    assert pickle.loads(pickle.dumps(grid)) == grid != Grid(4, pixels=[3, 17, 16, 100])


def test_a_block_reaches_across_seams_and_skips_the_missing_corner():
    block = Grid.block(8, 0, range(-2, 10), range(-2, 10))
    assert block.npix == 12 * 12 - 2 * 4
    assert set(block.places()[0].tolist()) == {0, 1, 2, 3, 4, 5, 8}


def test_a_small_footprint_at_a_huge_nside_is_a_planar_image():
    grid = Grid.block(8192, 5, range(4001, 4021), range(8100, 8150), "nested")
    x, weight = torch.randn(1, 2, 50, 20), torch.randn(3, 2, 3, 3)
    expected = torch.conv2d(x, weight, padding=1).flatten(2)
    assert_matches(sphere_conv2d(x.flatten(2), weight, grid=grid), expected, 1e-5)


def test_the_cache_is_bounded_and_backward_outlives_the_grid(monkeypatch):
    monkeypatch.setattr(tables, "MAX_ENTRIES", 2)
    x, weight = torch.randn(1, 1, 9, requires_grad=True), torch.ones(1, 1, 3, 3)
    total = sum(
        sphere_conv2d(x, weight, grid=Grid.block(8, 0, range(n, n + 3), range(3))) for n in range(5)
    )
    gc.collect()
    total.sum().backward()
    assert x.grad.flatten().tolist() == [20, 30, 20, 30, 45, 30, 20, 30, 20]
    assert len(tables._entries) == 2


def test_grids_ignore_the_default_device():
    with torch.device("meta"):
        assert ragged(12, "xy").coarser().pixels.device.type == "cpu"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Grid(0), "nside must be from 1"),
        (lambda: Grid(12), "power of two"),
        (lambda: Grid(4, "nest"), "order must be one of"),
        (lambda: Grid(16384), "part of the sky"),
        (lambda: Grid(2, pixels=[48]), "0 to 47"),
        (lambda: Grid(2, pixels=[1, 1]), "twice"),
        (lambda: Grid(2, pixels=np.ones(48, bool)), "flatnonzero"),
        (lambda: Grid(3, "xy").coarser(), "odd"),
        (lambda: Grid.patch(8, 3, 0), "power of two"),
        (lambda: Grid.patch(8, 4, 48), "0 to 47"),
    ],
)
def test_bad_grids_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize("nside", [1, 16, 8192, 32768])
def test_nested_numbers_are_healpys(nside):
    face, x, y = (torch.randint(size, (500,)) for size in (12, nside, nside))
    expected = healpy.xyf2pix(nside, x.numpy(), y.numpy(), face.numpy(), nest=True)
    assert pixel_numbers(nside, "nested", face, x, y).tolist() == expected.tolist()
