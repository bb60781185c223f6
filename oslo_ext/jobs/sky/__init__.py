"""Denoises a HEALPix map.

No script fits the thresholds in this folder, and only some have a derivation beside them.
`python benchmarks sky/quality` shows their effect on simulated skies.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from tqdm import tqdm

from ...geometry.grid import Grid
from ...models.drunet import SphereDRUNet
from ...ops.recycling import recycled_signals
from ..arrays import add_change, real_array
from ..devices import pick_device
from ..outcome import Outcome, Report, tell
from ..sphere import check_levels, model_on, nside_step, pixels_at_once
from .change import lowered_where_quiet, section_change
from .noise import Field, check_noise_arguments
from .pyramid import Pyramid
from .sections import Section, Sections

_MAX_PIXELS = 1 << 24  # in a section, whose indices and float64 values are on the host
_LEVELS = (1e-4, 1e4)  # times the typical sigma: pixels beyond these are left out
_RANGE = 2.5e5  # times its sigma: further from the median, float32 cannot see the noise
_NO_GAIN = "no change was found that would lower the error"


def denoise_map(
    values: np.ndarray,
    sigma: float | np.ndarray | None = None,
    order: str | None = None,
    *,
    grid: Grid | None = None,
    polarised: bool = False,
    variance: np.ndarray | None = None,
    hits: np.ndarray | None = None,
    strength: float = 1.0,
    model: SphereDRUNet | None = None,
    device: str | torch.device | None = None,
    progress: bool = False,
    report: Report | None = None,
) -> np.ndarray:
    """The map with less noise, in the same shape and dtype.

    Args:
        values: (pixels,), or a colour map of (3, pixels), of any range and sign. Pixels that are
            UNSEEN, masked, not finite or part of a fill are holes: they stay, and reach no other.
        sigma: the white noise's standard deviation in the map's own units: a number, or an array
            that broadcasts to `values`. None takes it from `variance`, or measures it, and raises
            ValueError if the finest scales are not white.
        order: of a whole sphere: "nested", the default, "ring" or "xy".
        grid: the pixels and their order, for part of the sky.
        polarised: `values` is (Q, U) or (I, Q, U), with the sign of U that healpy uses.
        variance: the noise's variance as a file states it, which is checked against the map.
        hits: how often each pixel was observed. The variance is taken to fall in proportion.
        report: is called with an `Outcome` for each field of `values`.

    The other arguments are those of `denoise_panorama`.
    """
    groups = _groups(real_array(values, "values").shape, polarised)
    grid = _grid_of(values.shape[-1], order, grid)
    noises = check_noise_arguments(values.shape, sigma, variance, hits)
    check_levels(None, strength)
    device = pick_device(device)
    model = model_on(device, model)

    result = values.copy()
    before, after = np.atleast_2d(values), np.atleast_2d(np.asarray(result))
    if strength == 0:
        noises = check_noise_arguments(values.shape, 0, None, None)
    fields = [Field.of(one, grid, *noise) for one, noise in zip(before, noises, strict=True)]
    for group in groups:
        job = _Job(fields[group], model, device, strength)
        known = np.logical_or.reduce([field.known for field in job.fields])
        if not known.any():
            continue
        max_pixels = min(pixels_at_once(model, device), _MAX_PIXELS)
        sections = Sections(grid, known, nside_step(model), max_pixels, len(job.fields) == 2)
        for section in tqdm(
            sections, "denoising", leave=False, unit="section", disable=not progress
        ):
            with torch.autocast(device.type, enabled=False):  # the filters need float32
                job.denoise(section, after[group])

    if polarised and (fields[-2].idle or fields[-1].idle):
        idle = "the other of Q and U has nothing to denoise"
        fields[-2:] = [replace(field, idle=field.idle or idle) for field in fields[-2:]]
    for field, new in zip(fields, after, strict=True):
        changed = ((new != field.values) & field.known).any()
        reason = "strength is 0" if strength == 0 else field.idle or _NO_GAIN
        tell(report, Outcome(field.sigma, field.source, None if changed else reason))
    return result


def _groups(shape: tuple[int, ...], polarised: bool) -> list[slice]:
    """The fields that are denoised together."""
    if polarised:
        if shape[:-1] not in ((2,), (3,)):
            raise ValueError(f"a polarised map is (Q, U) or (I, Q, U), not of shape {shape}")
        return [slice(0, 1)] * (shape[0] - 2) + [slice(-2, None)]
    if not shape or shape[:-1] not in ((), (1,), (3,)):
        raise ValueError(
            f"a map is (pixels,) or (3, pixels), not {shape}: pass Q and U with polarised=True, "
            "and others one by one"
        )
    return [slice(None)]


def _grid_of(npix: int, order: str | None, grid: Grid | None) -> Grid:
    if grid is None:
        return Grid.whole(npix, "nested" if order is None else order)
    if not isinstance(grid, Grid):
        raise TypeError(f"grid must be a Grid(nside, order, pixels), not {type(grid).__name__}")
    if order not in (None, grid.order):
        raise ValueError(
            f"order is {order!r}, but the grid's is {grid.order!r}: give the grid alone"
        )
    if grid.npix != npix:
        raise ValueError(f"the map has {npix} pixels, but {grid} has {grid.npix}")
    return grid


@dataclass
class _Job:
    """One field, Q and U, or three colours."""

    fields: list[Field]
    model: SphereDRUNet
    device: torch.device
    strength: float

    @torch.no_grad()
    @recycled_signals()
    def denoise(self, section: Section, result: np.ndarray) -> None:
        units = np.array([[field.sigma or 1] for field in self.fields]) * max(self.strength, 1)
        if section.turn is not None:  # Q and U are mixed, so they need one unit
            units[:] = units.max()
        tensor = partial(torch.as_tensor, dtype=torch.float32, device=self.device)
        values, levels = map(tensor, self._in_units(section, units))
        if not levels.any():
            return
        pyramid = Pyramid(section.grid)
        if checked := [i for i, field in enumerate(self.fields) if field.source != "given"]:
            expected = levels[checked] / max(self.strength, 1)
            lowered = lowered_where_quiet(pyramid, values[checked], expected)
            levels[checked] = lowered * max(self.strength, 1)
        # Seeded, so that a map always gives the same result.
        probe = tensor(np.random.default_rng(0x5EED).choice([-1, 1], values.shape))
        turn = None if section.turn is None else tensor(section.turn)
        change = section_change(self.model, pyramid, values, levels, probe, turn).cpu().numpy()

        own = section.core & (section.rows >= 0)
        rows = section.rows[own]
        part = result[:, rows]
        add_change(part, change[:, own] * (units * min(self.strength, 1)))
        result[:, rows] = part

    def _in_units(self, section: Section, units: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The section's values and their sigmas, both 0 where a pixel is left out."""
        values, levels = np.zeros((2, len(units), len(section.rows)))
        for index, field in enumerate(self.fields):
            known = (section.rows >= 0) & field.known[section.rows]
            rows = section.rows[known]
            if len(rows):
                own = field.values[rows].astype(float)
                # Q and U keep their offsets: turning would make one vary with longitude.
                centre = np.median(own[:: len(own) // 4096 | 1]) if section.turn is None else 0
                with np.errstate(over="ignore"):
                    values[index, known] = (own - centre) / units[index]
                levels[index, known] = field.sigmas(rows) / units[index] * max(self.strength, 1)
        usable = (levels > _LEVELS[0]) & (levels < _LEVELS[1]) & (abs(values) < _RANGE * levels)
        if section.turn is not None:
            usable &= usable.all(0)
        return np.where(usable, values, 0), np.where(usable, levels, 0)
