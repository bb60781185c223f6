"""What all spherical layers share."""

from torch import nn

from ..geometry.grid import Grid


class SphereLayer(nn.Module):
    """The grid of a call is the one passed to `forward`, else the one given here, which serves in
    nn.Sequential, else the whole sphere in NESTED order."""

    def __init__(self, *, grid: Grid | None = None) -> None:
        nn.Module.__init__(self)  # not that of a planar layer that a subclass also derives from
        self.grid = grid

    def _grid(self, passed: Grid | None) -> Grid | None:
        return self.grid if passed is None else passed

    def extra_repr(self) -> str:
        return "" if self.grid is None else f"grid={self.grid}"


def require_same_padding(padding: object, halo: int) -> None:
    """Checks the `padding` argument of a layer whose window reads `halo` pixels beyond a face."""
    names = ("same", "valid") if halo == 0 else ("same",)
    if padding not in (*names, halo, (halo, halo), [halo, halo]):
        raise ValueError(
            f'padding={padding!r} is not supported: the sphere has no border, so use "same" '
            f"or {halo}"
        )
