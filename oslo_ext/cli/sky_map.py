"""A FITS sky map on its way through `oslo-ext denoise`."""

import argparse
from pathlib import Path
from typing import Any

from ..jobs.outcome import Outcome
from .console import warn
from .options import job_options
from .tasks import Task


class SkyMap:
    def __init__(self, task: Task, args: argparse.Namespace) -> None:
        from ..files.sky_map import check_sky_map_output, read_sky_map

        check_sky_map_output(task.target)
        self.args, self.file = args, read_sky_map(task.source, args.columns)
        self.source = task.source
        self.before = self.file.values(self.file.columns[0]) if task.preview else None

    def denoise(self, model: Any, device: Any) -> dict[str, Outcome]:
        import numpy as np

        from ..jobs.sky_map import denoise_map

        sky, options = self.file, job_options(self.args, model, device)
        for column in sky.columns:  # each has its own units and its own noise
            values = sky.values(column)
            denoised = denoise_map(values, self.args.sigma, sky.order, **options)
            if self.args.sigma is None and np.array_equal(denoised, values, equal_nan=True):
                warn(f"{self.source}: {column} is unchanged; if it has noise, give --sigma")
            sky.update(column, denoised)
        return {}

    def picture(self) -> Any:
        from ..files.preview import compare_sky_maps

        assert self.before is not None
        return compare_sky_maps(
            self.before, self.file.values(self.file.columns[0]), self.file.order
        )

    def write(self, path: Path) -> list[str]:
        from ..files.sky_map import write_sky_map

        write_sky_map(path, self.file)
        return []
