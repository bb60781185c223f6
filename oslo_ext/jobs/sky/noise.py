"""Settles a map's noise, from what the caller gives and from the map itself."""

import math
from dataclasses import dataclass

import numpy as np

from ...geometry.grid import Grid
from ..arrays import check_sigma
from .survey import Survey, UnknownNoise, check_order, known_pixels

_PLAUSIBLE = (
    0.85  # a stated variance is rejected if the map shows less than this share of its sigma
)

Noise = tuple[np.ndarray | None, np.ndarray | None, np.ndarray | None]  # sigma, variance, hits


def check_noise_arguments(
    shape: tuple[int, ...], sigma: object, variance: object, hits: object
) -> list[Noise]:
    """The arguments for each field of a map, as (pixels,) arrays that may repeat one number."""
    if sigma is not None and variance is not None:
        raise ValueError("give sigma or variance, not both")
    named = {"sigma": sigma, "variance": variance, "hits": hits}
    each = [_for_each_field(name, given, shape) for name, given in named.items()]
    return list(zip(each[0], each[1], each[2], strict=True))


def _for_each_field(name: str, given: object, shape: tuple[int, ...]) -> list[np.ndarray | None]:
    if given is None:
        return [None] * math.prod(shape[:-1])
    wanted = f"{name} must be a number, or an array that broadcasts to the map's shape, {shape}"
    try:
        array = np.asarray(given)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{wanted}: {error}") from None
    if array.dtype.kind not in "uif" + "b" * (name == "hits"):
        raise TypeError(f"{wanted}, not {type(given).__name__} of {array.dtype}")
    if np.ma.is_masked(given):
        array = np.where(np.ma.getmaskarray(np.ma.asarray(given)), np.nan, array)
    if name == "sigma" and array.ndim == 0:
        check_sigma(float(array))
    elif name == "sigma" and ((array < 0) & known_pixels(array)).any():
        raise ValueError("sigma must be zero or more in every pixel, or NaN or UNSEEN in a hole")
    try:
        return list(np.atleast_2d(np.broadcast_to(array, shape)))
    except ValueError:
        each = f"; one for each row is ({shape[0]}, 1)" if len(shape) > 1 else ""
        raise ValueError(f"{wanted}, not of shape {array.shape}{each}") from None


@dataclass(frozen=True)
class Field:
    """One quantity of a map, such as I, Q or a colour, and its noise.

    Attributes:
        known: the pixels to denoise.
        sigma: the typical noise.
        source: where that came from.
        pattern: each pixel's noise as a multiple of `sigma`, if it varies.
        idle: why there is nothing to denoise, if so.
    """

    values: np.ndarray
    known: np.ndarray
    sigma: float
    source: str
    pattern: np.ndarray | None = None
    idle: str | None = None

    @classmethod
    def of(
        cls,
        field: np.ndarray,
        grid: Grid,
        sigma: np.ndarray | None,
        variance: np.ndarray | None,
        hits: np.ndarray | None,
    ) -> "Field":
        values, known = np.asarray(field), known_pixels(field)
        source = "measured" if sigma is None else "given"

        def idle(reason: str) -> Field:
            return cls(values, np.zeros_like(known), 0.0, source, idle=reason)

        if sigma is not None and not sigma.any():
            return idle("sigma is 0")
        for given in sigma, variance, hits:
            if given is not None:
                known &= np.isfinite(given) & (given > 0)
        if not known.any():
            return idle("every pixel is a hole")
        survey = Survey(values, known, grid)
        check_order(survey)
        if len(fills := survey.fill_values()):
            known &= ~np.isin(values, fills)
            if not known.any():
                return idle("it has only flat regions, which hold no noise")
            survey = Survey(values, known, grid)

        stated, pattern = _typical_and_pattern(sigma, variance, hits, known)
        if sigma is not None:
            return cls(values, known, stated, source, pattern)
        if variance is not None and not survey.noise(1, pattern) < _PLAUSIBLE * stated:
            return cls(values, known, stated, "from the variance", pattern)
        try:
            measured = survey.white_noise(pattern)
        except UnknownNoise as error:
            doubt = "" if variance is None else "the map is smoother than its variance allows, and "
            raise UnknownNoise(f"{doubt}{error}") from None
        if not measured:
            return idle("no noise was found; if it has some, give sigma")
        return cls(values, known, measured, source, pattern)

    def sigmas(self, rows: np.ndarray) -> np.ndarray | float:
        return self.sigma if self.pattern is None else self.sigma * self.pattern[rows].astype(float)


def _typical_and_pattern(
    sigma: np.ndarray | None,
    variance: np.ndarray | None,
    hits: np.ndarray | None,
    known: np.ndarray,
) -> tuple[float, np.ndarray | None]:
    """From the first of the three that is given."""
    for given, power in (sigma, 1.0), (variance, 0.5), (hits, -0.5):
        if given is None:
            continue
        if given.strides == (0,):  # one number
            return float(given[0]) ** power, None
        typical = float(np.median(given[known][:: int(known.sum()) // 65536 | 1]))
        relative = np.where(known, given, np.float64(typical)) / typical
        return typical**power, (relative**power).clip(1e-9, 1e9).astype(np.float32)
    return 1.0, None
