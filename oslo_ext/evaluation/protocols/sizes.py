"""The grids that a photo is compared on."""

import math
from dataclasses import dataclass
from typing import Self

DEFAULT_WIDTH = 3072
_REDUCTION = 5056 / 9104  # the width of the paper's equirectangular grid, over that of its photos


@dataclass(frozen=True)
class Sizes:
    """Grids with about as many pixels each, reduced from the photo as much as the paper's are.

    Attributes:
        high, width: of the photo, and of the equirectangular image.
        nside, cube: the side of a HEALPix face, and of a cube's.
    """

    high: int
    width: int
    nside: int
    cube: int

    @classmethod
    def of(cls, high: int, step: int = 8) -> Self:
        """Every side is a multiple of `step`, so that the networks can halve it."""
        if high < 8 * step:
            raise ValueError(f"the tables need a width of {8 * step} pixels or more, not {high}")
        width = round(high * _REDUCTION / (2 * step)) * 2 * step
        nside, cube = (round(width / math.sqrt(2 * faces) / step) * step for faces in (12, 6))
        return cls(high, width, nside, cube)

    def __str__(self) -> str:
        return (
            f"{self.high} wide: nside {self.nside}, ERP {self.width}x{self.width // 2}, "
            f"cube faces of {self.cube}"
        )
