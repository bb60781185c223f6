"""Times whole models on our layers beside their own code, after checking that they agree.

DLWP is physicsnemo's HEALPixRecUNet (pip install nvidia-physicsnemo), for one pass through the
network. The U-Net has cBottle's shapes. ResNet-18 and ConvNeXt-T are timm's, moved by to_sphere.
The rival of those three is pad+conv. A training step is the forward pass, a loss and every
parameter's gradient. A GPU runs under bfloat16 autocast, a CPU in float32.
"""

import argparse
import copy
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from conv_speed import added_peak_megabytes, captured, require_close
from rivals import image_models, weather_models
from timing import race
from torch import nn
from torch.utils._pytree import tree_map

from oslo_ext import fuse_face_padding, to_sphere

NSIDE, UNET_BLOCKS = 64, 4
BATCHES = {"dlwp": 8, "unet": 2, "resnet18": 8, "convnext_tiny": 8}
MODES = ("inference", "training")


class Rivals(NamedTuple):
    models: dict[str, nn.Module]  # "ours" is the first
    arguments: list[Any]


def build(name: str, device: torch.device, nside: int, batch: int, blocks: int) -> Rivals:
    torch.manual_seed(0)
    if name in image_models.OPTIONS:
        planar = image_models.classifier(name)
        models = {
            "ours": to_sphere(planar),
            "pad+conv": image_models.OnPaddedFaces(planar, nside, batch),
        }
        arguments = [torch.randn(batch, 1, 12 * nside**2, 3).permute(0, 3, 1, 2)]
    elif name == "unet":
        theirs, arguments = weather_models.unet(nside, batch, blocks)
        models = {
            "ours": weather_models.on_sphere_layers(copy.deepcopy(theirs)),
            "pad+conv": theirs,
        }
    else:
        theirs, arguments = weather_models.dlwp(nside, batch, channels_last=True)
        channels_first, _ = weather_models.dlwp(nside, batch, channels_last=False)
        channels_first.load_state_dict(theirs.state_dict())
        models = {
            "ours": fuse_face_padding(copy.deepcopy(theirs)),
            "their code": theirs,
            "their code, channels first": channels_first,
            "pad+conv": weather_models.with_gathered_padding(copy.deepcopy(theirs), nside, batch),
        }
    for model in models.values():
        model.to(device)
    return Rivals(models, tree_map(lambda tensor: tensor.to(device), arguments))


def step(model: nn.Module, arguments: list[Any], device: torch.device, training: bool) -> Any:
    """Returns the output, and for a training step then the gradients."""
    if hasattr(model, "reset"):
        model.reset()  # DLWP's hidden state, which would tie this step's graph to the last one's
    mixed = torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda")
    with torch.set_grad_enabled(training), mixed:
        out = model(*arguments)
    if not training:
        return (out,)
    gradients = torch.autograd.grad(out.float().square().mean(), list(model.parameters()))
    return out.detach(), *gradients


def gpu_rows(
    device: torch.device | str,
    shrink: int,
    name: str,
    mode: str,
    compiled: Sequence[str] = ("ours", "pad+conv"),
    blocks: int = UNET_BLOCKS,
    batch: int | None = None,
    rounds: int = 3,
    only: Sequence[str] = (),
) -> Iterator[dict[str, Any]]:
    """Times every rival, or `only` some, eager; and those in `compiled` under torch.compile too."""
    device, training = torch.device(device), mode == "training"
    nside = max(NSIDE // shrink, 32 if name in image_models.OPTIONS else 16)
    batch = batch or max(BATCHES[name] // shrink, 1)
    # physicsnemo marks its padding for a profiler, which would break its compiled graph.
    torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = lambda *_: None
    models, arguments = build(name, device, nside, batch, blocks)
    for model in models.values():
        model.train(training)
    for rival in compiled:
        models[f"compiled {rival}"] = torch.compile(models[rival], fullgraph=True, dynamic=False)
    works = {
        rival: partial(step, model, arguments, device, training)
        for rival, model in models.items()
        if not only or rival.removeprefix("compiled ") in ("ours", *only)
    }
    ours = works["ours"]()
    for rival, work in list(works.items())[1:]:
        torch.cuda.empty_cache()  # other processes may want it while this one compiles
        theirs = work()
        for index in {0, len(ours) - 1}:  # the output, and the last bias's gradient
            tolerance = 0.05 if device.type == "cuda" else 1e-4
            require_close(rival, ours[index].float(), theirs[index].float(), tolerance)

    title = {"dlwp": "DLWP", "unet": f"U-Net, {blocks} blocks a level"}.get(name, name)
    case = f"{title}, nside {nside}, batch {batch}, {mode}"
    times = race(works, device, rounds, burst_ms=20 if device.type == "cuda" else 0)
    peaks = {rival: added_peak_megabytes(work, device) for rival, work in works.items()}
    yield {"case": case, "ms": times, "MB": peaks}
    if device.type == "cuda" and name == "unet":  # whose small layers leave a GPU waiting
        graphs = {rival: captured(work) for rival, work in works.items()}
        yield {"case": f"{case}, as a CUDA graph", "ms": race(graphs, device, rounds)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--models", nargs="+", default=list(BATCHES), choices=BATCHES)
    parser.add_argument("--modes", nargs="+", default=MODES, choices=MODES)
    parser.add_argument(
        "--compile", nargs="*", default=[], choices=["ours", "pad+conv", "their code"]
    )
    parser.add_argument("--only", nargs="+", default=(), help="the rivals to time beside ours")
    parser.add_argument("--batch", type=int, help="by default each model's own")
    parser.add_argument("--blocks", type=int, default=UNET_BLOCKS, help="at each U-Net level")
    parser.add_argument("--shrink", type=int, default=1, help="divides nside and the batch")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    for name in args.models:
        compiled = [rival for rival in args.compile if name == "dlwp" or rival != "their code"]
        for mode in args.modes:
            options = compiled, args.blocks, args.batch, args.rounds, args.only
            for row in gpu_rows(args.device, args.shrink, name, mode, *options):
                print(row["case"])
                for rival, ms in row["ms"].items():
                    memory = f"{row['MB'][rival]:8.0f} MB" if "MB" in row else ""
                    print(f"  {rival:28}{ms:10.1f} ms{ms / row['ms']['ours']:7.2f} x ours{memory}")


if __name__ == "__main__":
    main()
