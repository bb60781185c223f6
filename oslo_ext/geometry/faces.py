"""The twelve faces: how pixels are numbered in them, and how they meet.

A pixel's place is (face, x, y), as `healpy.pix2xyf` gives it. Arguments broadcast.
"""

from functools import cache

import healpy
import numpy as np
import torch
from torch import Tensor

ORDERS = ("nested", "ring", "xy")
# (dx, dy) of the neighbours, in the order of healpy.get_all_neighbours.
NEIGHBOUR_STEPS = ((-1, 0), (-1, 1), (0, 1), (1, 1), (1, 0), (1, -1), (0, -1), (-1, -1))

Places = tuple[Tensor, Tensor, Tensor]


@cache
def _nested_offsets(nside: int) -> Tensor:
    """The NESTED number of (x, 0) in face 0. That of (0, y) is twice as large."""
    return torch.from_numpy(healpy.xyf2pix(nside, np.arange(nside), 0, 0, nest=True))


def pixel_numbers(nside: int, order: str, face: Tensor, x: Tensor, y: Tensor) -> Tensor:
    if order == "xy":
        return (face * nside + y) * nside + x
    if order == "nested":
        offsets = _nested_offsets(nside).to(x.device)
        return (face * nside**2 + 2 * offsets[y]) + offsets[x]
    numbers = healpy.xyf2pix(nside, *(part.cpu().numpy() for part in (x, y, face)))
    return torch.as_tensor(numbers, device=x.device)


def pixel_places(nside: int, order: str, numbers: Tensor) -> Places:
    if order == "xy":
        return numbers // nside**2, numbers % nside, numbers // nside % nside
    x, y, face = (
        torch.as_tensor(part, dtype=torch.int64, device=numbers.device)
        for part in healpy.pix2xyf(nside, numbers.cpu().numpy(), nest=order == "nested")
    )
    return face, x, y


def _turn(x: Tensor, y: Tensor, quarters: Tensor, nside: int) -> tuple[Tensor, Tensor]:
    x, y = torch.where(quarters % 2 == 1, y, x), torch.where(quarters % 2 == 1, nside - 1 - x, y)
    return torch.where(quarters > 1, nside - 1 - x, x), torch.where(quarters > 1, nside - 1 - y, y)


@cache
def adjacent_faces() -> Tensor:
    """Entry [face, 1 + dy, 1 + dx] is the face on that side, or -1, and the number of quarter
    turns (x, y) -> (y, nside - 1 - x) that lead into its frame."""
    nside = 4  # the smallest at which one pixel on a side tells all four turns apart
    table = torch.zeros(12, 3, 3, 2, dtype=torch.int64, device="cpu")
    faces = torch.arange(12, device="cpu")
    table[:, 1, 1, 0] = faces
    for index, (dx, dy) in enumerate(NEIGHBOUR_STEPS):
        x, y = (torch.full_like(faces, (0, 1, nside - 1)[step + 1]) for step in (dx, dy))
        start = pixel_numbers(nside, "nested", faces, x, y).numpy()
        reached = torch.from_numpy(healpy.get_all_neighbours(nside, start, nest=True)[index])
        face, true_x, true_y = pixel_places(nside, "nested", reached.clamp(min=0))
        turned_x, turned_y = _turn((x + dx) % nside, (y + dy) % nside, faces[:4, None], nside)
        quarters = ((turned_x == true_x) & (turned_y == true_y)).int().argmax(0)
        table[:, 1 + dy, 1 + dx] = torch.stack([face.where(reached >= 0, -1), quarters], 1)
    return table


def locate(nside: int, face: Tensor, x: Tensor, y: Tensor) -> tuple[Places, Tensor]:
    """The true place of coordinates that may lie up to one face's width outside `face`, and whether
    the frame turns on the way, as it does between polar faces. Where nothing lies, the face is -1.
    """
    side_x, side_y = x // nside, y // nside
    table = adjacent_faces().to(x.device)
    other, quarters = table[face, side_y.clamp(-1, 1) + 1, side_x.clamp(-1, 1) + 1].unbind(-1)
    other = other.where((side_x.abs() <= 1) & (side_y.abs() <= 1), -1)
    return (other, *_turn(x % nside, y % nside, quarters, nside)), quarters != 0
