"""A FITS sky map on its way through `oslo-ext denoise`."""

import argparse
from pathlib import Path
from typing import Any

from ..jobs.outcome import Outcome
from .options import job_options
from .tasks import Task


class SkyMap:
    def __init__(self, task: Task, args: argparse.Namespace) -> None:
        from ..files.sky_map import check_sky_map_output, read_sky_maps

        check_sky_map_output(task.target)
        self.args, self.tables = args, read_sky_maps(task.source, args.columns)
        self.before = self._first_column() if task.preview else None

    def _first_column(self) -> Any:
        return self.tables[0].values(self.tables[0].columns[0])

    def denoise(self, model: Any, device: Any) -> dict[str, Outcome]:
        from ..jobs.sky_table import denoise_table

        outcomes, options = {}, job_options(self.args, model, device)
        for sky in self.tables:
            table = f"HDU {sky.hdus.index(sky.table)} " if len(self.tables) > 1 else ""
            for column, outcome in denoise_table(sky, self.args.sigma, **options).items():
                outcomes[table + column] = outcome
        return outcomes

    def picture(self) -> Any:
        from .preview import compare_sky_maps

        assert self.before is not None
        return compare_sky_maps(self.before, self._first_column(), self.tables[0].order)

    def write(self, path: Path) -> list[str]:
        from ..files.sky_map import write_sky_map

        write_sky_map(path, self.tables[0])
        return []
