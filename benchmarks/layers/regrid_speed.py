"""Times regridding beside embedding_bag with ready tables, which is earth2grid's way; a new
rotation beside a copy; and sampling beside healpy.

Latitude-longitude fields come in planes, as files hold them, or channels-last. Spheres come
pixel-major, as layers give them, or in planes. embedding_bag returns the layout that suits it.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from timing import clock, race
from torch import Tensor, nn

from oslo_ext import Grid, LatLonToSphere, SphereToLatLon
from oslo_ext.functional import sphere_rotate, sphere_sample

Row = dict[str, Any]
Map = Callable[[Tensor], Tensor]
CHANNELS = 64


def era5(nside: int, shrink: int) -> tuple[LatLonToSphere, SphereToLatLon]:
    rows, grid = 720 // shrink, Grid(max(nside // shrink, 1))
    lat, lon = np.linspace(90, -90, rows + 1), np.arange(2 * rows) * 180 / rows
    return LatLonToSphere(lat, lon, grid), SphereToLatLon(grid, lat, lon)


def bags(layer: nn.Module, like: Tensor) -> list[Map]:
    """The layer's own weights, four to a bag, in embedding_bag without and with a copy first."""
    table = layer._regridding.table(like)
    taps = table.starts[:-1, None] + torch.arange(4, device=like.device)
    is_tap, taps = taps < table.starts[1:, None], taps.clamp(max=len(table.sources) - 1)
    order = slice(None) if table.targets is None else table.targets.argsort()
    index, weights = (
        table.sources[taps][order],
        (table.weights[taps] * is_tap)[order].to(like.dtype),
    )

    def bag(x: Tensor, copy: bool) -> Tensor:
        rows = x.flatten(0, 1).flatten(1).T
        rows = rows.contiguous() if copy else rows
        return nn.functional.embedding_bag(index, rows, per_sample_weights=weights, mode="sum").T[
            None
        ]

    return [partial(bag, copy=False), partial(bag, copy=True)]


def laid_out(shape: tuple[int, ...], planes: bool, **options: Any) -> Tensor:
    if planes:
        return torch.randn(1, CHANNELS, *shape, **options)
    return torch.randn(1, *shape, CHANNELS, **options).movedim(-1, 1)


def with_backward(regrid: Map, x: Tensor, grad: Tensor) -> object:
    out = regrid(x)
    return torch.autograd.grad(out, x, grad.view(out.shape))


def against_bags(
    case: str, ours: Map, rivals: list[Map], x: Tensor, planes_out: bool, **timing: Any
) -> Iterator[Row]:
    """Forward, and with backward, beside the faster of the rivals."""
    out = ours(x)
    torch.testing.assert_close(out.flatten(2), rivals[0](x), atol=0.05, rtol=0.02)
    grad = laid_out(out.shape[2:], planes_out, device=x.device, dtype=x.dtype)
    leaf, ways = x.detach().requires_grad_(), [ours, *rivals]
    for suffix, calls in [
        ("", [partial(way, x) for way in ways]),
        (", with backward", [partial(with_backward, way, leaf, grad) for way in ways]),
    ]:
        ours_ms, *others = race(dict(enumerate(calls)), x.device, rounds=3, **timing).values()
        yield {"case": case + suffix, "ms": {"ours": ours_ms, "embedding_bag": min(others)}}


def one_way_rows(device: torch.device, shrink: int, dtypes: list[torch.dtype]) -> Iterator[Row]:
    for nside in 256, 64:
        for layer, dtype in product(era5(nside, shrink), dtypes):
            to_sphere = isinstance(layer, LatLonToSphere)
            shape = layer.shape if to_sphere else (layer.grid.npix,)
            for planes in to_sphere, not to_sphere:
                x = laid_out(shape, planes, device=device, dtype=dtype)
                case = f"ERA5 {'to' if to_sphere else 'from'} nside {nside}, "
                case += f"{str(dtype)[6:]} {'planes' if planes else 'pixel-major'}"
                rivals = bags(layer, x)[: 1 + planes]
                yield from against_bags(case, layer, rivals, x, not to_sphere, burst_ms=8)


def round_trip_rows(device: torch.device, shrink: int, dtypes: list[torch.dtype]) -> Iterator[Row]:
    there, back = era5(256, shrink)
    for dtype in dtypes:
        x = laid_out(there.shape, True, device=device, dtype=dtype)
        firsts, (second, _) = bags(there, x), bags(back, x)
        rivals = [lambda x, first=first, second=second: second(first(x)) for first in firsts]
        case = f"ERA5 to nside 256 and back, {str(dtype)[6:]} planes"
        yield from against_bags(case, nn.Sequential(there, back), rivals, x, True)


def rotation_rows(device: torch.device, shrink: int, dtypes: list[torch.dtype]) -> Iterator[Row]:
    """No table of a rotation is kept, so each call is as a new one."""
    turn, npix = torch.linalg.qr(torch.randn(3, 3)).Q, Grid(max(256 // shrink, 1)).npix
    for dtype in dtypes:
        signal = torch.randn(1, npix, 16, device=device, dtype=dtype).mT
        for name, x in ("pixel-major", signal), ("planes", signal.contiguous()):
            calls = {
                "ours": partial(sphere_rotate, x, turn),
                "clone": x.clone,
                "copy_": partial(torch.empty_like(x).copy_, x),
            }
            case = f"a new rotation of 16 channels at nside 256, {str(dtype)[6:]} {name}"
            yield {"case": case, "ms": race(calls, device)}


def sampling_rows(shrink: int) -> Iterator[Row]:
    import healpy

    random, count = np.random.default_rng(0), 1_000_000 // shrink**2
    lon, lat = random.uniform(0, 360, count), np.degrees(np.arcsin(random.uniform(-1, 1, count)))
    for nside in 64, 256:
        maps = random.normal(size=(8, Grid(max(nside // shrink, 1)).npix))
        calls = {
            "ours": partial(sphere_sample, torch.from_numpy(maps), lon, lat),
            "healpy": partial(healpy.get_interp_val, maps, lon, lat, nest=True, lonlat=True),
        }
        error = abs(calls["ours"]().numpy() - calls["healpy"]()).max()
        case = f"8 float64 maps at nside {nside}, a million random points, off by {error:.0e}"
        yield {"case": case, "ms": race(calls, "cpu", rounds=3)}


def gpu_rows(device: torch.device, shrink: int) -> Iterator[Row]:
    dtypes = [torch.bfloat16, torch.float32]
    yield from round_trip_rows(device, shrink, dtypes)
    yield from one_way_rows(device, shrink, dtypes)
    yield from rotation_rows(device, shrink, dtypes)


def set_up_rows(device: torch.device, shrink: int) -> Iterator[Row]:
    """The first pass there and back, with gradients, of one channel: all four tables are made."""
    start = clock(device)
    there, back = era5(256, shrink)
    x = torch.ones(there.shape, device=device, requires_grad=True)
    back(there(x)).sum().backward()
    yield {"case": "set-up for nside 256 and back", "ms": {"ours": 1e3 * (clock(device) - start)}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    usual = ["set-up", "round-trip", "rotate", "sample"]
    parser.add_argument("sections", nargs="*", default=usual, help=f"of {usual} and one-way")
    parser.add_argument("--device", default="cpu", type=torch.device)
    parser.add_argument("--shrink", type=int, default=1, help="divides sizes, for a rehearsal")
    args = parser.parse_args()
    dtypes = [torch.float32] + [torch.bfloat16] * (args.device.type == "cuda")
    sections = {
        "set-up": set_up_rows(args.device, args.shrink),
        "round-trip": round_trip_rows(args.device, args.shrink, dtypes),
        "one-way": one_way_rows(args.device, args.shrink, dtypes),
        "rotate": rotation_rows(args.device, args.shrink, dtypes),
        "sample": sampling_rows(args.shrink),
    }
    for name in args.sections:
        for row in sections[name]:
            ours = row["ms"].pop("ours")
            rivals = (f"; {way} {ms:.3g} ms ({ms / ours:.2f}x)" for way, ms in row["ms"].items())
            print(f"{row['case']}: {ours:.4g} ms{''.join(rivals)}", flush=True)


if __name__ == "__main__":
    main()
