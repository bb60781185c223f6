"""Times resampling between a photo and the sphere, beside cv2.remap with Lanczos-4.

OpenCV reads and writes twelve bare faces, so it is wrong at the seams and does not filter at the
poles. It is timed with and without the coordinate maps that it needs.
"""

import argparse

import cv2
import numpy as np
import torch
from timing import race

from oslo_ext.functional import equirectangular_to_healpix, healpix_to_equirectangular

Maps = tuple[np.ndarray, np.ndarray]


def photo_coordinates(nside: int, width: int) -> Maps:
    """The column and row of each pixel of the faces, stacked."""
    face = np.arange(12, dtype=np.float32)[:, None, None]
    along = np.arange(nside, dtype=np.float32) / nside
    ring = face // 4 + 2 - (along + along[:, None] + 1 / nside)
    from_pole = np.minimum(ring, 4 - ring)
    z = np.where(from_pole < 1, (1 - from_pole**2 / 3) * np.sign(2 - ring), (2 - ring) / 1.5)
    octants = face % 4 * 2 + (face // 4 != 1) + (along - along[:, None]) / np.minimum(from_pole, 1)
    columns, rows = (octants + 4) % 8 * (width / 8), np.arccos(z) * (width / 2 / np.pi)
    return (columns - 0.5).reshape(-1, nside), (rows - 0.5).reshape(-1, nside)


def face_coordinates(nside: int, width: int) -> Maps:
    """The column and row, in the stacked faces, of each pixel of the photo."""
    z = np.cos((np.arange(width // 2) + 0.5) * 2 * np.pi / width)[:, None].astype(np.float32)
    from_pole = np.where(abs(z) > 2 / 3, np.sqrt(3 - 3 * abs(z)), 2 - 1.5 * abs(z))
    quadrant, within = np.divmod((np.arange(width, dtype=np.float32) + 0.5) * 4 / width + 2, 1)
    north, east = (2 - from_pole) * np.sign(z) / 2, (within - 0.5) * np.minimum(from_pole, 1)
    x, y = north + east, north - east
    left, below = x < 0, y < 0
    face = (quadrant + (below & ~left)) % 4 + np.float32(4) * left + np.float32(4) * below
    return (x + left) * nside - 0.5, (face + y + below) * nside - 0.5


def remap(image: np.ndarray, maps: Maps) -> np.ndarray:
    return cv2.remap(image, *maps, cv2.INTER_LANCZOS4, borderMode=cv2.BORDER_REPLICATE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=4096)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    width, nside = args.width, args.width // 4
    coarse = np.random.default_rng(0).random((width // 32, width // 16, 3), np.float32)
    photo = cv2.resize(coarse, (width, width // 2), interpolation=cv2.INTER_CUBIC)
    image = torch.from_numpy(photo).to(args.device).permute(2, 0, 1)
    signal = equirectangular_to_healpix(image, nside, "xy")
    faces = signal.T.reshape(-1, nside, 3).cpu().numpy()

    def report(name: str, ours, source, coordinates, expected) -> None:
        maps = coordinates(nside, width)
        if not np.median(abs(remap(source, maps) - expected)) < 0.005:
            raise SystemExit(f"{name}: OpenCV's result differs from ours")
        rivals = {
            "ours": ours,
            "remap and its maps": lambda: remap(source, coordinates(nside, width)),
            "remap alone": lambda: remap(source, maps),
        }
        times = race(rivals, args.device, rounds=3)
        cells = (f"{way} {ms:.1f} ms ({ms / times['ours']:.1f}x)" for way, ms in times.items())
        print(f"{name}: {', '.join(cells)}")

    def to_sphere() -> torch.Tensor:
        return equirectangular_to_healpix(image, nside, "xy")

    def to_photo() -> torch.Tensor:
        return healpix_to_equirectangular(signal, width // 2, width, "xy")

    print(f"{width}x{width // 2} float32 RGB, nside {nside}")
    report("to the sphere", to_sphere, photo, photo_coordinates, faces)
    report(
        "to the photo", to_photo, faces, face_coordinates, to_photo().permute(1, 2, 0).cpu().numpy()
    )


if __name__ == "__main__":
    main()
