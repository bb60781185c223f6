"""OSLO's n-hop convolution."""

from functools import reduce

import torch
from torch import Tensor, nn

from ..geometry.grid import Grid
from .base import SphereLayer
from .conv import SphereConv2d

_AGGREGATIONS = ("sum", "concat", "max")


class SphereMultiHopConv2d(SphereLayer):
    """Reaches `hops` pixels far by a chain of 3x3 convolutions, and aggregates all their outputs.

    With "concat" each link of the chain has `out_channels // hops` channels.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        hops: int = 2,
        aggregation: str = "sum",
        bias: bool = True,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        grid: Grid | None = None,
    ) -> None:
        super().__init__(grid=grid)
        if aggregation not in _AGGREGATIONS:
            raise ValueError(f"aggregation must be one of {_AGGREGATIONS}, not {aggregation!r}")
        if hops < 1:
            raise ValueError(f"hops must be at least 1, not {hops}")
        if aggregation == "concat" and out_channels % hops:
            raise ValueError(f"to concatenate, out_channels must be a multiple of hops={hops}")
        self.aggregation = aggregation
        width = out_channels // hops if aggregation == "concat" else out_channels
        self.hops = nn.ModuleList(
            SphereConv2d(
                width if hop else in_channels, width, bias=bias, device=device, dtype=dtype
            )
            for hop in range(hops)
        )

    def forward(self, x: Tensor, grid: Grid | None = None) -> Tensor:
        outputs = []
        for hop in self.hops:
            x = hop(x, self._grid(grid))
            outputs.append(x)
        if self.aggregation == "concat":
            channels = min(x.dim() - 2, 1)  # torch.cat keeps the layout only along the last axis
            rows = [output.movedim(channels, -1) for output in outputs]
            return torch.cat(rows, -1).movedim(-1, channels)
        return reduce(torch.add if self.aggregation == "sum" else torch.maximum, outputs)
