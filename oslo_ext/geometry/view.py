"""View: the part of the sphere that an equirectangular image shows."""

from dataclasses import astuple, dataclass

_SLACK = 1e-9


@dataclass(frozen=True)
class View:
    """The outer edges of an image, in degrees. The default is the whole sphere.

    Longitude is healpy's phi and grows with the column; the first row is the northern one.
    """

    west: float = -180.0
    east: float = 180.0
    south: float = -90.0
    north: float = 90.0

    def __post_init__(self) -> None:
        if not (abs(self.west) <= 720 and 0 < self.east - self.west <= 360 + _SLACK):
            raise ValueError(f"east must lie beyond west, by at most 360 degrees: {self}")
        if not -90 - _SLACK <= self.south < self.north <= 90 + _SLACK:
            raise ValueError(f"north must lie above south, both within 90 degrees of 0: {self}")

    @property
    def edges(self) -> tuple[float, ...]:
        return astuple(self)

    @property
    def wraps(self) -> bool:
        return self.east - self.west > 360 - _SLACK
