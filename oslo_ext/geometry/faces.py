"""The twelve faces: how pixels are numbered in them, and how they meet.

A pixel's place is (face, x, y), as `healpy.pix2xyf` gives it. Arguments broadcast. healpy
takes a second to import, so only the functions that need it do.
"""

from functools import cache

import torch
from torch import Tensor

ORDERS = ("nested", "ring", "xy", "pad_xy")
# (dx, dy) of the neighbours, in the order of healpy.get_all_neighbours.
NEIGHBOUR_STEPS = ((-1, 0), (-1, 1), (0, 1), (1, 1), (1, 0), (1, -1), (0, -1), (-1, -1))
# `adjacent_faces` for faces 0, 4 and 8. Each of the others lies a quarter turn east of the last.
_FACES_AROUND = (
    ((8, 5, -1), (4, 0, 1), (-1, 3, 2)),
    ((-1, 8, 5), (11, 4, 0), (7, 3, -1)),
    ((10, 9, -1), (11, 8, 5), (-1, 4, 0)),
)
_TURNS = (
    ((0, 0, 0), (0, 0, 1), (0, 3, 2)),
    ((0, 0, 0), (0, 0, 0), (0, 0, 0)),
    ((2, 3, 0), (1, 0, 0), (0, 0, 0)),
)

Places = tuple[Tensor, Tensor, Tensor]


@cache
def _nested_offsets(nside: int) -> Tensor:
    """The NESTED number of (x, 0) in face 0. That of (0, y) is twice as large."""
    x, bits = (torch.arange(count, device="cpu") for count in (nside, nside.bit_length()))
    return ((x[:, None] >> bits & 1) << 2 * bits).sum(1)


def pixel_numbers(nside: int, order: str, face: Tensor, x: Tensor, y: Tensor) -> Tensor:
    if order == "xy":
        return (face * nside + y) * nside + x
    if order == "pad_xy":
        return (face * nside + (nside - 1 - x)) * nside + (nside - 1 - y)
    if order == "nested":
        offsets = _nested_offsets(nside).to(x.device)
        return (face * nside**2 + 2 * offsets[y]) + offsets[x]
    import healpy

    numbers = healpy.xyf2pix(nside, *(part.cpu().numpy() for part in (x, y, face)))
    return torch.as_tensor(numbers, device=x.device)


def pixel_places(nside: int, order: str, numbers: Tensor) -> Places:
    if order == "xy":
        line = numbers // nside
        face = line // nside
        return face, numbers - line * nside, line - face * nside
    if order == "pad_xy":
        face, column, row = pixel_places(nside, "xy", numbers)
        return face, nside - 1 - row, nside - 1 - column
    import healpy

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
    faces, turns = torch.tensor([_FACES_AROUND, _TURNS], device="cpu")[:, :, None]
    eastwards = torch.arange(4, device="cpu")[:, None, None]
    faces = (faces // 4 * 4 + (faces + eastwards) % 4).where(faces >= 0, -1)
    return torch.stack([faces, turns.expand_as(faces)], -1).flatten(0, 1)


def locate(nside: int, face: Tensor, x: Tensor, y: Tensor) -> tuple[Places, Tensor]:
    """The true place of coordinates that may lie up to one face's width outside `face`, and whether
    the frame turns on the way, as it does between polar faces. Where nothing lies, the face is -1.
    """
    side_x, side_y = x // nside, y // nside
    table = adjacent_faces().to(x.device)
    other, quarters = table[face, side_y.clamp(-1, 1) + 1, side_x.clamp(-1, 1) + 1].unbind(-1)
    other = other.where((side_x.abs() <= 1) & (side_y.abs() <= 1), -1)
    return (other, *_turn(x % nside, y % nside, quarters, nside)), quarters != 0
