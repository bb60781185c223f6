"""A comparison as text, with its tables in Markdown."""

from collections import Counter
from collections.abc import Iterable
from itertools import product
from statistics import fmean

from . import METRICS, PROTOCOLS, Comparison


def format_tables(comparison: Comparison) -> str:
    """The grids used, then the mean over photos for each protocol and metric."""
    sigmas = comparison.sigmas
    lines = [
        f"{count} photo{'s' * (count > 1)}, {sizes}"
        for sizes, count in Counter(comparison.sizes).items()
    ]
    for protocol, metric in product(PROTOCOLS, METRICS):
        lines += ["", _line(f"{protocol} protocol, {metric}", (f"{sigma:g}" for sigma in sigmas))]
        lines.append("|---" * (1 + len(sigmas)) + "|")
        for row in comparison.rows:
            means = (fmean(comparison.scores[protocol, metric, row, sigma]) for sigma in sigmas)
            lines.append(_line(row, (f"{mean:.2f}" for mean in means)))
    return "\n".join(lines)


def _line(head: str, cells: Iterable[str]) -> str:
    return f"| {' | '.join([head, *cells])} |"
