"""Every benchmark runs, at a tiny size, to a line of its results. No time is checked."""

import json
import os
import re
import runpy
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import pytest
from processes import exit_codes
from samples import save

from oslo_ext import SphereDRUNet
from oslo_ext.data.town_square import depth_scene, panorama_scene

FOLDER = Path(__file__).parents[2] / "benchmarks"
LISTED = subprocess.check_output([sys.executable, FOLDER], text=True).splitlines()
NAMES = [line.split()[0] for line in LISTED]

# Each one's arguments, which may name the files of `inputs`, and a pattern that it must print.
TINY = {
    "chart": ("report.json", "wrote performance.png"),
    "conv_speed": ("--shapes 4,4 --rounds 1", r"with backward.*\nnside 4.*\ngeometric mean"),
    "depth/pairings": ("maps -o run --seconds 0.01 --batch-size 1 --patch 16", r"psnr 5\+b\+5"),
    "depth/quality": ("maps --shrink 4", r"a\.png[\s\S]*Outliers removed"),
    "depth/speed": ("--size 32x24 --rounds 1", "GFLOP/s"),
    "gpu_report": (
        "--device cpu --only ceilings --shrink 512 --train wide photos maps --train-seconds 1",
        r"copy: [\d.]+ ms[\s\S]*panorama: passed[\s\S]*depth: passed",
    ),
    "gpu_speed": (
        "ceilings panorama depth --device cpu --shrink 128",
        "denoise_depth",
    ),
    "layers/bilateral_speed": (
        "--sizes 48x32 --windows 5 --rivals opencv --rounds 1",
        "x opencv: ",
    ),
    "layers/depthwise_speed": ("--shrink 64 --rounds 1", "bilinear.*with backward"),
    "layers/fit_costs": ("--layers 3 --rounds 1", "weight gradient[\\s\\S]*these costs"),
    "layers/layer_speed": ("--shrink 32", "compiled: "),
    "layers/regrid_accuracy": ("--nsides 4 --rows 19", "conservative[\\s\\S]*rain"),
    "layers/regrid_speed": ("set-up round-trip one-way rotate sample --shrink 60", "healpy"),
    "layers/resample_speed": ("--width 256", "to the photo: "),
    "model_speed": (
        "--models unet --modes inference --shrink 64 --blocks 1 --rounds 1",
        r"inference\n.*ours",
    ),
    "photos/detail": ("photos --side 16 --sigma 3", r"themselves[\s\S]*the best[\s\S]*given"),
    "photos/hdr_light": ("light.pfm", "16 samples: "),
    "photos/paper_tables": ("photos photos -o run --steps 1 --high 128 --sigma 30", "Crops in"),
    "photos/quality": ("wide --parts white --sigma 30 --weights small.safetensors", "clean photos"),
    "photos/speed": ("--widths 64 --views 40x24", r"64x32[\s\S]*40x24"),
    "sky/quality": ("--nside 16 --every 45", "E-mode"),
    "sweep": (
        "small conv copies layers filters --cases 1 --rounds 1",
        r"filters\n[\s\S]*all: 1 cases",
    ),
}


@pytest.fixture(scope="module")
def photo():
    return np.rint(255 * panorama_scene(64)).astype(np.uint8)


@pytest.fixture
def inputs(tmp_path, photo):
    save(tmp_path / "photos/a.png", photo)
    save(tmp_path / "wide/a.png", photo.repeat(16, 0).repeat(16, 1))
    save(tmp_path / "light.pfm", photo.astype(np.float32) + 1)
    save(tmp_path / "maps/a.png", depth_scene(32, 48).clip(0, 60_000).astype(np.uint16))
    SphereDRUNet(3, (4, 4), 0, 2, residual=True).save(tmp_path / "small.safetensors")
    times = dict.fromkeys(["ours", "planar", "pad+conv", "compiled pad+conv"], 1.0)
    parts = {"forward": {"rows": [{"case": "forward 8, 4", "ms": times}]}}
    (tmp_path / "report.json").write_text(json.dumps({"device": "cpu", "parts": parts}))
    return tmp_path


def run_in(folder, *arguments):
    """As `python benchmarks`, but torch.compile, which takes minutes, does nothing."""
    os.chdir(folder)
    os.environ.update(TORCHDYNAMO_DISABLE="1", CUDA_VISIBLE_DEVICES="", MPLBACKEND="agg")
    sys.argv = [str(FOLDER), *arguments]
    sys.path.insert(0, str(FOLDER))
    with open("printed.txt", "w") as file, redirect_stdout(file):
        runpy.run_path(str(FOLDER), run_name="__main__")


@pytest.mark.parametrize("name", sorted({*NAMES, *TINY}))
def test_it_runs_at_a_tiny_size(name, inputs):
    assert name in TINY, f"give {name} its tiny arguments in this file"
    arguments, expected = TINY[name]
    assert exit_codes(run_in, (inputs, name, *arguments.split())) == [0]
    assert re.search(expected, (inputs / "printed.txt").read_text())
