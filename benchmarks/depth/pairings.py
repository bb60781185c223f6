"""Trains the paper's four pairings, with and without the bilateral step, and the paper's weights.

    python benchmarks depth/pairings TRAINING_MAPS -o FOLDER --seconds 150

All eight train on the same batches. The two 5+5 networks then train on, and are the ones that ship.
Score any of the files with `oslo-ext evaluate depth TEST_MAPS --weights FILE`.
"""

import argparse
from dataclasses import replace
from itertools import product
from pathlib import Path

import torch

from oslo_ext import SRCNN
from oslo_ext.data.depth.maps import read_clean_maps
from oslo_ext.jobs.devices import pick_device
from oslo_ext.training import depth


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("maps", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--seconds", type=float, default=150)
    parser.add_argument("--learning-rate", type=float, default=depth.RECIPE.learning_rate)
    parser.add_argument("--batch-size", type=int, default=depth.BATCH_SIZE)
    parser.add_argument("--patch", type=int, default=depth.PATCH_SIZE)
    parser.add_argument("--device")
    args = parser.parse_args()

    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    maps, folder = read_clean_maps(args.maps), args.output
    device = pick_device(args.device)
    trainer = depth.DepthTrainer(
        maps, device, batch_size=args.batch_size, patch_size=args.patch, sensor_share=0.2
    )
    recipe = replace(depth.RECIPE, seconds=args.seconds, learning_rate=args.learning_rate)

    firsts = [SRCNN(3), SRCNN(5)]
    trainer.train_first(firsts, depth.share_of(recipe, 0.27), folder / "first")
    pairings = [depth.pcnn_behind(*choice) for choice in product(firsts, (3, 5), (False, True))]
    trainer.train_second(pairings, depth.share_of(recipe, 0.2), folder / "pairings")
    for model in pairings:
        model.save(folder / f"{depth.name_of(model)}.safetensors")
    without, shipped = pairings[-2:]
    trainer.train_second([without, shipped], depth.share_of(recipe, 0.53), folder / "shipped")
    without.save(folder / "pcnn_without_bilateral.safetensors")
    shipped.save(folder / "pcnn.safetensors")


if __name__ == "__main__":
    main()
