"""Draws the forward times of a report from gpu_report.py. Needs matplotlib."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

RIVALS = {
    "ours": "#1b6ca8",
    "planar": "#b9bec4",
    "compiled pad+conv": "#e8a33d",
    "pad+conv": "#c4523b",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path)
    parser.add_argument("-o", "--output", default="performance.png")
    args = parser.parse_args()
    report = json.loads(args.report.read_text())
    rows = sorted(report["parts"]["forward"]["rows"], key=lambda row: int(row["case"].split()[-1]))

    figure, axes = plt.subplots(figsize=(9, 3.6), layout="constrained")
    for index, (name, colour) in enumerate(RIVALS.items()):
        positions = np.arange(len(rows)) + (index - 1.5) * 0.21
        bars = axes.bar(positions, [row["ms"][name] for row in rows], 0.2, color=colour, label=name)
        axes.bar_label(bars, fmt="%.2f", size=8)
    axes.set_xticks(range(len(rows)), [row["case"].removeprefix("forward ") for row in rows])
    axes.set(
        xlabel="nside, channels", ylabel="ms", title=f"One convolution in bf16, {report['device']}"
    )
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(args.output, dpi=100)
    print(f"wrote {args.output}")


if __name__ == "__main__":
    main()
