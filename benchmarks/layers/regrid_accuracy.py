"""Takes fields on ERA5's grid to the sphere and back, and prints the errors and the set-up time."""

import argparse

import numpy as np
import torch
from timing import clock

from oslo_ext import Grid, LatLonToSphere, SphereToLatLon
from oslo_ext.reference.regrid import cell_areas, harmonics


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="*", default=["bilinear", "conservative"])
    parser.add_argument("--nsides", nargs="+", type=int, default=[64, 256])
    parser.add_argument("--rows", type=int, default=721, help="of latitude")
    args = parser.parse_args()
    lat, lon = np.linspace(90, -90, args.rows), np.linspace(0, 360, 2 * args.rows - 2, False)
    waves, areas = harmonics(lon, lat[:, None]).float(), cell_areas(lat)
    rain = torch.rand(len(lat), len(lon), generator=torch.Generator().manual_seed(0)) ** 9
    mean = rain.double().mean(1) @ areas
    for method in args.methods:
        for grid in map(Grid, args.nsides):
            start = clock()
            there, back = (
                LatLonToSphere(lat, lon, grid, method),
                SphereToLatLon(grid, lat, lon, method),
            )
            wet_sphere = there(rain)
            wet_cells, seconds = back(wet_sphere), clock() - start
            on_sphere = there(waves)
            errors = on_sphere - harmonics(*grid.lonlat()), back(on_sphere) - waves
            means = wet_sphere.double().mean(), wet_cells.double().mean(1) @ areas
            print(
                f"{method}, nside {grid.nside}: set-up {seconds:.1f} s; there and back, off by\n"
                f"  harmonics to degree 3: {' and '.join(f'{e.abs().max():.3%}' for e in errors)}\n"
                f"  a constant: {' and '.join(f'{e[0].abs().max():.0e}' for e in errors)}\n"
                f"  the mean of rain: {' and '.join(f'{abs(m / mean - 1):.0e}' for m in means)}; "
                f"its least value is {min(wet_sphere.min(), wet_cells.min()):.1e}"
            )


if __name__ == "__main__":
    main()
