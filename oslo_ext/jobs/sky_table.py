"""Denoises the columns of a FITS table, with what its other columns say of their noise."""

from dataclasses import replace
from typing import Any

import numpy as np

from ..files.sky_columns import polarised_pair
from ..files.sky_map import SkyMapFile
from ..geometry.grid import Grid
from .outcome import Outcome
from .sky import denoise_map
from .sky.survey import UnknownNoise


def denoise_table(
    sky: SkyMapFile, sigma: float | None = None, **options: Any
) -> dict[str, Outcome]:
    """Changes `sky.columns` in place, as `oslo-ext denoise` does, and says what was done to each.
    `options` are `strength`, `model`, `device` and `progress`, as for `denoise_map`."""
    grid, outcomes = Grid(sky.nside, sky.order, sky.pixels), dict[str, Outcome]()
    iau = str(sky.table.header.get("POLCCONV")).strip().upper() == "IAU"
    for column in sky.columns:
        if column in outcomes:
            continue
        names = polarised_pair(column, sky.maps) or [column]
        signs = np.array([[1], [-1 if iau else 1]], np.float32)[: len(names)]
        variances = [
            one for name in names if sigma is None and (one := sky.variance(name)) is not None
        ]
        told: list[Outcome] = []
        try:
            result = denoise_map(
                np.stack([sky.stored(name) for name in names]) * signs,
                sigma,
                grid=grid,
                polarised=len(names) == 2,
                variance=np.stack(variances) if len(variances) == len(names) else None,
                hits=sky.hits(),
                report=told.append,
                **options,
            )
        except UnknownNoise as error:
            others = ", or choose other columns" if set(sky.columns) - set(names) else ""
            raise UnknownNoise(f"{' and '.join(names)}: {error}{others}") from None
        for name, values, outcome in zip(names, result * signs, told, strict=True):
            if name in sky.columns:
                reason = (
                    outcome.unchanged or "the changes are less than the step between its values"
                )
                changed = sky.store(name, values)
                outcomes[name] = replace(outcome, unchanged=None if changed else reason)
    return outcomes
