"""What a window reads. It is torch's planar window, unpadded, on each face with its halo."""

from dataclasses import dataclass
from functools import cache
from itertools import product

from ..halo import require_corner_rule


@dataclass(frozen=True)
class Stencil:
    """A square window. Its taps are numbered as in a flattened weight.

    Attributes:
        stride: 2 leads to the grid of half the nside.
        corners: what the halo holds where only three faces meet: "zero" or "fill".
        mirrored: the window's rows run along -x and its columns along -y, as in "pad_xy" order.
        shuffled: it leads to the grid of twice the nside. Each child has a window of its own,
            whose taps follow those of the child before.
    """

    size: int
    stride: int = 1
    dilation: int = 1
    corners: str = "zero"
    mirrored: bool = False
    shuffled: bool = False

    def __post_init__(self) -> None:
        require_corner_rule(self.corners)
        if self.size < 1 or self.dilation < 1:
            raise ValueError(
                f"kernel_size={self.size} and dilation={self.dilation} must both be positive"
            )
        if self.stride not in (1, 2):
            raise ValueError(
                f"stride={self.stride} is not supported: use 1 or 2, or a power of two that equals "
                "kernel_size. A stride counts along each axis, as in nn.Conv2d, so OSLO's stride "
                "4, which keeps one pixel in four, is stride=2"
            )
        if self.size % 2 == 0 and (self.stride != 2 or self.dilation != 1):
            raise ValueError(
                f"kernel_size={self.size} has no centre: an even size needs stride=2 and dilation=1"
            )

    @property
    def key(self) -> str:
        """Names the stencil in the arguments of torch ops, which take no Python objects."""
        flags = ("m" if self.mirrored else "") + ("s" if self.shuffled else "")
        return f"{self.size}:{self.stride}:{self.dilation}:{self.corners}:{flags}"

    @staticmethod
    @cache
    def from_key(key: str) -> "Stencil":
        size, stride, dilation, corners, flags = key.split(":")
        return Stencil(int(size), int(stride), int(dilation), corners, "m" in flags, "s" in flags)

    @property
    def halo(self) -> int:
        """How far it reads beyond a face: the `padding` of torch's layer."""
        return self.dilation * ((self.size - 1) // 2)

    @property
    def window(self) -> tuple[int, int]:
        """The last two dimensions of a weight."""
        return (4, self.size**2) if self.shuffled else (self.size, self.size)

    @property
    def offsets(self) -> list[tuple[int, int]]:
        """(dx, dy) for each tap: the output at (x, y) reads (stride x + dx, stride y + dy)."""
        steps = [self.dilation * index - self.halo for index in range(self.size)]
        if self.mirrored:
            steps = [self.stride - 1 - step for step in steps]
            return list(product(steps, steps))
        return [(dx, dy) for dy, dx in product(steps, repeat=2)]
