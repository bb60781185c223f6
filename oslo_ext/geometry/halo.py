"""A face with its halo is a planar image. This finds the pixels in that image's cells.

Two corners of each face's halo lie where only three faces meet, and hold no pixels. The rule "zero"
leaves them empty. The rule "fill", which is NVIDIA's, repeats pixels from the faces beside them.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .faces import locate
from .grid import Grid

CORNER_RULES = ("zero", "fill")


class Cells(NamedTuple):
    """Each cell holds the mean of two rows of a signal, where row -1 counts as zero. The two are
    the same, except on the diagonals of the filled corners of equatorial faces."""

    first: Tensor
    second: Tensor
    # True where the pixel's own face does not see the cell's face at the opposite offset: across a
    # seam between polar faces, where the frame turns, and in those filled corners.
    one_way: Tensor


def require_corner_rule(corners: str) -> None:
    if corners not in CORNER_RULES:
        raise ValueError(f"corners must be one of {CORNER_RULES}, not {corners!r}")


def halo_cells(grid: Grid, corners: str, face: Tensor, x: Tensor, y: Tensor) -> Cells:
    """The cells at (x, y) in the frame of `face`, inside it or outside. Arguments broadcast.
    Cells more than nside outside are empty."""

    def rows(face: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        (face, x, y), turned = locate(grid.nside, face, x, y)
        return grid.rows(face.clamp(min=0), x, y).long().where(face >= 0, -1), turned

    face, x, y = torch.broadcast_tensors(face, x, y)
    first, one_way = rows(face, x, y)
    if corners == "zero":
        return Cells(first, first, one_way)

    n = grid.nside
    side_x, side_y, equatorial = x // n, y // n, face // 4 == 1
    filled = side_x * side_y == torch.where(equatorial, 1, -1)
    face, x, y, side, equatorial = (part[filled] for part in (face, x, y, side_x, equatorial))
    # A polar corner shows the next face of the row, as if the frame did not turn.
    polar, _ = rows(face // 4 * 4 + (face + side) % 4, x % n, y % n)
    # An equatorial corner is sheared: each half slides along the diagonal's side onto the face
    # that it touches. `a` and `b` count outwards from the corner.
    edge = torch.where(side > 0, n, -1)
    a, b = (x - edge) * side, (y - edge) * side
    along_x, _ = rows(face, x, edge - side * (a - b).clamp(min=1))
    along_y, _ = rows(face, edge - side * (b - a).clamp(min=1), y)
    second = first.clone()
    first[filled] = along_x.where(a >= b, along_y).where(equatorial, polar)
    second[filled] = along_x.where(a > b, along_y).where(equatorial, polar)
    one_way[filled] = equatorial
    return Cells(first, second, one_way)
