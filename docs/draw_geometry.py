"""Draws geometry.png, beside this file."""

from pathlib import Path

import healpy
import matplotlib.pyplot as plt
import numpy as np
import torch

from oslo_ext import Grid
from oslo_ext.geometry.faces import locate, pixel_numbers

COLOURS = plt.get_cmap("Set3")
figure = plt.figure(figsize=(13, 6.4))
healpy.mollview(np.arange(12), title="", cmap=COLOURS, cbar=False, sub=(2, 2, 1), flip="geo")
for face in range(12):
    theta, phi = healpy.pix2ang(1, face)
    healpy.projtext(theta, phi - 0.15 * (face == 6), str(face), ha="center", va="center", size=13)


def draw(place: int, title: str, faces: np.ndarray, labels: np.ndarray, first: int = 0) -> None:
    axes = figure.add_subplot(2, 4, place, title=title, xlabel="x", ylabel="y", aspect=1)
    span = np.arange(first, first + len(faces))
    axes.pcolormesh(span, span, np.ma.masked_less(faces, 0), cmap=COLOURS, vmin=0, vmax=11, ec="w")
    axes.set(xticks=span, yticks=span)
    for (y, x), label in np.ndenumerate(labels):
        axes.text(first + x, first + y, label, ha="center", va="center", size=9)


span = torch.arange(4)
for place, order in (5, "nested"), (6, "ring"), (7, "xy"):
    numbers = Grid(4, order).rows(torch.tensor(0), span[None], span[:, None]).numpy()
    draw(place, f'Face 0 at nside 4, "{order}"', np.zeros((4, 4)), numbers)

taps = [["8 S", "7 SE", "6 E"], ["1 SW", "0", "5 NE"], ["2 W", "3 NW", "4 N"]]
draw(3, "OSLO's taps at (dx, dy)", np.ones((3, 3)), np.array(taps), -1)

span = torch.arange(-1, 5)
(faces, x, y), _ = locate(4, torch.tensor(0), span[None], span[:, None])
halo = np.where(
    faces >= 0, pixel_numbers(4, "nested", faces.clamp(min=0), x, y).numpy().astype(str), "none"
)
draw(4, "Face 0 and its neighbours", faces.numpy(), halo, -1)
figure.subplots_adjust(hspace=0.4, wspace=0.35, left=0.05, right=0.98, top=0.93, bottom=0.08)
figure.savefig(Path(__file__).with_name("geometry.png"), dpi=80)
