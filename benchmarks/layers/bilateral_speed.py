"""Times the bilateral filter beside OpenCV on the same disc, and kornia on the same square.

All in float32. On a GPU the rivals are kornia eager and compiled, at 1080p with a window of 9.
kornia computes our formula, which is checked; OpenCV's colour distance differs.
"""

import argparse
import statistics
from functools import partial
from itertools import product

import cv2
import torch
from timing import Work, race
from torch import Tensor

from oslo_ext.functional import bilateral_filter

SIGMA_SPACE, SIGMA_RANGE = 3.0, 0.1
SIZES = ("640x480", "1920x1080", "3840x2160")

Times = dict[str, float]


def noisy_steps(width: int, height: int, channels: int, device: str | torch.device) -> Tensor:
    """Channels last, with values about 0 to 1."""
    blocks = torch.rand(1, channels, height // 40 + 1, width // 40 + 1, device=device)
    image = torch.nn.functional.interpolate(blocks, (height, width))
    image = image + 0.05 * torch.randn_like(image)
    return image.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)


def opencv_rivals(x: Tensor, window: int) -> dict[str, Work]:
    array = x[0].permute(1, 2, 0).numpy()
    return {
        "ours": partial(bilateral_filter, x, window, SIGMA_SPACE, SIGMA_RANGE, window="disc"),
        "opencv": partial(cv2.bilateralFilter, array, window, SIGMA_RANGE, SIGMA_SPACE),
    }


def against_opencv(x: Tensor, window: int, rounds: int = 5) -> Times:
    return race(opencv_rivals(x, window), "cpu", rounds)


def against_kornia(x: Tensor, window: int, rounds: int = 5, compiled: bool = False) -> Times:
    from kornia.filters import bilateral_blur

    x = x.contiguous()  # kornia's faster layout
    space = torch.full((1, 2), SIGMA_SPACE, device=x.device)

    def theirs() -> Tensor:
        return bilateral_blur(x, window, SIGMA_RANGE, space, color_distance_type="l2")

    ours = partial(bilateral_filter, x, window, SIGMA_SPACE, SIGMA_RANGE)
    rivals = {"ours": ours, "kornia": theirs}
    if compiled:
        torch.compiler.reset()
        rivals["compiled kornia"] = torch.compile(theirs, dynamic=False)
    inside = (..., slice(window, -window), slice(window, -window))  # kornia mirrors the border
    torch.testing.assert_close(ours()[inside], theirs()[inside], rtol=0, atol=1e-4)
    return race(rivals, x.device, rounds)


@torch.no_grad()
def gpu_times(device: str | torch.device = "cuda", channels: int = 1) -> Times:
    """Milliseconds for 1080p and window 9: "ours", "kornia" and "compiled kornia"."""
    return against_kornia(noisy_steps(1920, 1080, channels, device), 9, compiled=True)


def print_table(rows: dict[str, Times]) -> None:
    others = [name for name in next(iter(rows.values())) if name != "ours"]
    head = ["ours", *others, *(f"x {name}" for name in others)]
    print(f"\n{'ms':36}" + "".join(f"{name:>18}" for name in head))
    for label, times in rows.items():
        cells = [times["ours"], *(times[name] for name in others)]
        cells += [times[name] / times["ours"] for name in others]
        print(f"{label:36}" + "".join(f"{cell:18.{3 if cell < 1 else 2}f}" for cell in cells))
    for name in others:
        ratios = [times[name] / times["ours"] for times in rows.values()]
        mean = statistics.geometric_mean(ratios)
        print(f"x {name}: geometric mean {mean:.2f}, least {min(ratios):.2f}")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--sizes", nargs="+", default=SIZES, metavar="WIDTHxHEIGHT")
    parser.add_argument("--channels", nargs="+", type=int, default=(1, 3))
    parser.add_argument("--windows", nargs="+", type=int, default=(5, 9, 15))
    parser.add_argument(
        "--rivals", nargs="+", default=("opencv", "kornia"), choices=("opencv", "kornia")
    )
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    torch.manual_seed(0)
    if args.device != "cpu":
        print(torch.cuda.get_device_name(args.device))
        label = "1920x1080, {} channels, window 9"
        print_table({label.format(count): gpu_times(args.device, count) for count in args.channels})
        return
    cv2.setNumThreads(torch.get_num_threads())
    print(f"{torch.get_num_threads()} threads")
    for rival in args.rivals:
        measure, rows = {"opencv": against_opencv, "kornia": against_kornia}[rival], {}
        for size, channels, window in product(args.sizes, args.channels, args.windows):
            width, height = map(int, size.split("x"))
            x = noisy_steps(width, height, channels, "cpu")
            rows[f"{size}, {channels} channels, window {window}"] = measure(x, window, args.rounds)
        print_table(rows)


if __name__ == "__main__":
    main()
