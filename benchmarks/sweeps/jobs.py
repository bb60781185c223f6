"""The sweep's cases for filters, resampling, whole jobs and commands."""

import random
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest import mock

import cv2
import numpy as np
import torch
from conv_speed import forward_only
from depth.speed import noisy_depth
from layers.bilateral_speed import SIGMA_RANGE, SIGMA_SPACE, noisy_steps, opencv_rivals
from layers.resample_speed import face_coordinates, photo_coordinates, remap
from photos.speed import SIGMA, noisy_photo
from rivals.convolutions import PadConv, drunet
from sweeps.layers import signal
from timing import Case

from oslo_ext import Grid, SphereDRUNet, denoise_depth, denoise_map, denoise_panorama, functional
from oslo_ext.jobs.panorama import fitted_nside
from oslo_ext.models.srcnn import SRCNN


def _log_uniform(rng: random.Random, low: int, high: int, step: int = 1) -> int:
    return round(low * (high / low) ** rng.random() / step) * step


def filter_case(rng: random.Random) -> Case:
    """Against OpenCV, which on the sphere filters bare faces and is wrong at the seams."""
    kind, channels = rng.choice(("plane", "sphere", "to sphere", "to photo")), rng.choice((1, 3))
    window = rng.choice((3, 5, 7, 9, 15))
    if kind == "plane":
        width, height = (_log_uniform(rng, 64, 3000) for _ in range(2))
        rivals = opencv_rivals(noisy_steps(width, height, channels, "cpu"), window)
        return Case(f"bilateral {width}x{height}x{channels}, window {window}", *rivals.values())
    nside = _log_uniform(rng, 16, 512, 4)
    faces = noisy_steps(nside, 12 * nside, channels, "cpu")
    sphere, width = faces.flatten(2), 4 * nside
    if kind == "sphere":
        settings = window // 2, SIGMA_SPACE, SIGMA_RANGE
        return Case(
            f"sphere bilateral {channels}, nside {nside}, radius {window // 2}",
            partial(functional.sphere_bilateral_filter, sphere, *settings, grid=Grid(nside, "xy")),
            opencv_rivals(faces, window)["opencv"],
        )
    if kind == "to sphere":
        source, maps = noisy_steps(width, width // 2, channels, "cpu"), photo_coordinates
        ours = partial(functional.equirectangular_to_healpix, source, nside, "xy")
    else:
        source, maps = faces, face_coordinates
        ours = partial(functional.healpix_to_equirectangular, sphere, width // 2, width, "xy")
    array = source[0].permute(1, 2, 0).numpy()
    name = f"resampling {kind}, {channels} channels, nside {nside}"
    return Case(name, ours, lambda: remap(array, maps(nside, width)))


def job_case(rng: random.Random) -> Case:
    """The depth job meets itself on torch's convolutions. The others, with all their resampling
    and noise measurement, meet their network alone on pad+conv."""
    kind = rng.choice(("panorama", "map", "depth"))
    if kind == "depth":
        width = _log_uniform(rng, 100, 1000)
        ours = partial(denoise_depth, noisy_depth(width * 3 // 4, width))
        theirs = mock.patch.object(SRCNN, "_in_tiles", SRCNN._layers)(lambda: ours())
        return Case(f"denoise_depth, {width} wide", ours, theirs)
    if kind == "panorama":
        width = _log_uniform(rng, 128, 1536, 2)
        nside, name = fitted_nside(width), f"denoise_panorama, {width} wide"
        ours = partial(denoise_panorama, noisy_photo(width))
    else:
        nside, order = 2 ** rng.randrange(4, 9), rng.choice(("nested", "ring"))
        name = f"denoise_map, nside {nside} {order}"
        values = np.random.default_rng(0).normal(0, SIGMA, 12 * nside**2)
        ours = partial(denoise_map, values, order=order)
    way = PadConv(Grid(nside, "xy"), "cpu", scales=4)
    model = SphereDRUNet.pretrained().to(memory_format=torch.channels_last)
    loaded = way.load(signal(1, 4, 12 * nside**2))
    return Case(name, ours, partial(forward_only, partial(drunet, way, model), loaded))


def _run(*arguments: object) -> tuple[float, str]:
    """The wall time of a Python process, from its start to its exit, and what it printed."""
    start = time.perf_counter()
    printed = subprocess.check_output([sys.executable, *map(str, arguments)], text=True)
    return time.perf_counter() - start, printed


def report_commands(photo: Path | None, rounds: int) -> None:
    """Each line is the round whose wall time is the median."""

    def median_run(*arguments: object) -> tuple[float, str]:
        return sorted(_run(*arguments) for _ in range(rounds))[rounds // 2]

    print()
    for code in "import torch", "import torch, oslo_ext; oslo_ext.SphereConv2d":
        print(f"{code}: {median_run('-c', code)[0]:.2f} s")
    for command in "--help", "info":
        print(f"oslo-ext {command}: {median_run('-m', 'oslo_ext', command)[0]:.2f} s")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for width in 512, 2048:
            cv2.imwrite(str(folder / f"{width}x{width // 2}.jpg"), noisy_photo(width))
        cv2.imwrite(str(folder / "640x480.png"), noisy_depth(480, 640))
        jobs = [("depth", folder / "640x480.png")]
        jobs += [("denoise", path) for path in filter(None, [*folder.glob("*.jpg"), photo])]
        for command, path in jobs:
            options = "-o", folder / "out", "--overwrite", "-q"
            script = Path(__file__).with_name("kernel_seconds.py")
            wall = median_run("-m", "oslo_ext", command, path, *options)[0]
            share = float(_run(script, command, path, *options)[1]) / wall
            print(f"oslo-ext {command} {path.name}: {wall:.2f} s, {share:.0%} in convolutions")
