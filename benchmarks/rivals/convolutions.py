"""The other ways to convolve on HEALPix, each in the memory layout that suits it best.

A baseline has `load` (from a signal on `grid`, not timed), `conv`, `shuffle` and `unload`.
"""

import torch
from torch import Tensor
from torch.nn import functional

from oslo_ext import Grid, SphereDRUNet, reorder
from oslo_ext.geometry.faces import locate, pixel_numbers
from oslo_ext.geometry.halo import halo_cells
from oslo_ext.reference.indices import ring_numbers, window_rows


def _scales(grid: Grid, count: int) -> list[Grid]:
    return [grid] if count == 1 else [grid, *_scales(grid.coarser(), count - 1)]


class Gather:
    """OSLO's formulation: one index_select, mask and matmul for each tap, on (B, N, C)."""

    def __init__(self, grid: Grid, device: torch.device | str, scales: int = 1) -> None:
        self.rows = {
            scale.npix: torch.from_numpy(window_rows(scale, ring_numbers(scale))).to(device)
            for scale in _scales(grid, scales)
        }

    def load(self, x: Tensor) -> Tensor:
        return x.mT.contiguous()

    def unload(self, x: Tensor) -> Tensor:
        return x.mT

    def conv(self, x: Tensor, weight: Tensor, stride: int = 1) -> Tensor:
        """Stride 2 needs NESTED order."""
        taps = weight.flatten(2).permute(2, 1, 0).contiguous()
        out = x[:, :: stride**2] @ taps[4]
        for tap, rows in enumerate(self.rows[x.shape[1]][:, :: stride**2]):
            if tap != 4:
                out += (x.index_select(1, rows.clamp(min=0)) * (rows >= 0)[:, None]) @ taps[tap]
        return out

    def shuffle(self, x: Tensor) -> Tensor:
        return x.unflatten(2, (-1, 4)).mT.flatten(1, 2)


class Planar:
    """Channels-last conv2d on bare faces, or on a NESTED patch. Wrong at the seams."""

    def __init__(self, grid: Grid, device: torch.device | str, scales: int = 1) -> None:
        self.order, self.faces = grid.order, 12 if grid.is_whole else 1

    def load(self, x: Tensor) -> Tensor:
        copies = 12 // self.faces  # a patch is numbered as a face is
        flat = reorder(x.repeat(1, 1, copies), self.order, "xy")[..., : x.shape[2]]
        side = round((x.shape[2] / self.faces) ** 0.5)
        return flat.mT.reshape(-1, side, side, x.shape[1]).contiguous().permute(0, 3, 1, 2)

    def unload(self, x: Tensor) -> Tensor:
        flat = x.permute(0, 2, 3, 1).reshape(len(x) // self.faces, -1, x.shape[1]).mT
        whole = reorder(flat.repeat(1, 1, 12 // self.faces), "xy", self.order)
        return whole[..., : flat.shape[2]]

    def conv(self, x: Tensor, weight: Tensor, stride: int = 1, dilation: int = 1) -> Tensor:
        padding, groups = dilation * ((weight.shape[2] - 1) // 2), x.shape[1] // weight.shape[1]
        return functional.conv2d(x, weight, None, stride, padding, dilation, groups)

    def shuffle(self, x: Tensor) -> Tensor:
        by_child = x.permute(0, 2, 3, 1).unflatten(3, (-1, 2, 2)).permute(0, 1, 4, 2, 5, 3)
        return by_child.reshape(len(x), 2 * x.shape[2], 2 * x.shape[3], -1).permute(0, 3, 1, 2)


class PadConv(Planar):
    """One gather into 12 haloed faces, then channels-last conv2d; no reorder back."""

    def __init__(
        self, grid: Grid, device: torch.device | str, scales: int = 1, width: int = 1
    ) -> None:
        super().__init__(grid, device)
        self.halos, self.width = {}, width
        for nside in (scale.nside for scale in _scales(grid, scales)):
            face, span = (
                torch.arange(12, device=device),
                torch.arange(-width, nside + width, device=device),
            )
            (face, x, y), _ = locate(nside, face[:, None, None], span, span[:, None])
            rows = pixel_numbers(nside, "xy", face, x, y).flatten()
            self.halos[nside] = rows.clamp(min=0), (rows < 0).nonzero()[:, 0]

    def conv(self, x: Tensor, weight: Tensor, stride: int = 1, dilation: int = 1) -> Tensor:
        _, channels, nside, _ = x.shape
        if weight.shape[2] > 2:
            side = nside + 2 * self.width
            rows, missing = self.halos[nside]
            flat = x.permute(0, 2, 3, 1).reshape(-1, 12 * nside**2, channels)
            x = _haloed(flat, rows, missing).view(-1, side, side, channels)
            x = x.permute(0, 3, 1, 2)
        return functional.conv2d(x, weight, None, stride, 0, dilation, channels // weight.shape[1])


def _haloed(flat: Tensor, rows: Tensor, missing: Tensor) -> Tensor:
    if len(flat) == 1:  # whole rows of a matrix are index_select's fast path
        return flat.squeeze(0).index_select(0, rows).index_fill_(0, missing, 0)
    return flat.index_select(1, rows).index_fill_(1, missing, 0)


class HEALPixPadding(torch.nn.Module):
    """Pads `batch` spheres of faces in one channels-last gather. In "pad_xy" order it is NVIDIA's
    padding, by name too. In "xy" order its corners are zero."""

    def __init__(self, nside: int, width: int, batch: int, order: str = "pad_xy") -> None:
        super().__init__()
        self.nside, self.p = nside, width
        span = torch.arange(-width, nside + width)
        face, grid = torch.arange(12)[:, None, None], Grid(nside, order)
        if order == "xy":
            cells = halo_cells(grid, "zero", face, span, span[:, None])
        else:
            cells = halo_cells(grid, "fill", face, nside - 1 - span[:, None], nside - 1 - span)
        is_empty = (cells.first < 0).flatten().repeat(batch)
        starts = grid.npix * torch.arange(batch)[:, None]
        first, second = ((starts + rows.flatten().clamp(min=0)).flatten() for rows in cells[:2])
        outside = (span < 0) | (span >= nside)
        is_halo = (outside[:, None] | outside).flatten().repeat(12 * batch)
        (halo,) = (is_halo & ~is_empty).nonzero(as_tuple=True)
        (mixed,) = (first != second).nonzero(as_tuple=True)
        read = torch.cat([halo, mixed])
        tables = {
            "first": first,
            "empty": is_empty.nonzero()[:, 0],
            "mixed": mixed,
            "pairs": torch.stack([first[mixed], second[mixed]]),
            "halo": read,
            "halo_rows": torch.cat([first[halo], second[mixed]]),
            "shares": 1 - (first != second)[read, None] / 2,
        }
        for name, table in tables.items():
            self.register_buffer(name, table, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        kind = x.device.type  # cast before the gather, and not in the convolution after it
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype
        rows = x.permute(0, 2, 3, 1).to(dtype, memory_format=torch.contiguous_format).contiguous()
        return _Pad.apply(rows, self.p, *self.buffers()).permute(0, 3, 1, 2)


class _Pad(torch.autograd.Function):
    """Its gradient scatters the halo alone, where autograd's would scatter every cell."""

    @staticmethod
    def forward(ctx, x, width, first, empty, mixed, pairs, *for_backward):
        ctx.width = width
        ctx.save_for_backward(*for_backward)
        rows, side = x.flatten(0, 2), x.shape[1] + 2 * width
        padded = rows.index_select(0, first)
        if len(empty):
            padded.index_fill_(0, empty, 0)
        if len(mixed):
            padded.index_copy_(0, mixed, rows[pairs].mean(0))
        return padded.view(-1, side, side, x.shape[3])

    @staticmethod
    def backward(ctx, grad):
        (halo, halo_rows, shares), inner = ctx.saved_tensors, slice(ctx.width, -ctx.width)
        beyond = grad.flatten(0, 2).index_select(0, halo) * shares.to(grad.dtype)
        inside = grad[:, inner, inner].contiguous()
        return inside.flatten(0, 2).index_add_(0, halo_rows, beyond).view_as(inside), *[None] * 8


def drunet(way: Gather | Planar, model: SphereDRUNet, x: Tensor) -> Tensor:
    """`model` on a baseline's convolution. `x` is loaded, and has the noise map as a channel."""

    def stage(blocks: torch.nn.Module, x: Tensor) -> Tensor:
        for block in blocks.children():
            x = way.conv(way.conv(x, block.first.weight).relu_(), block.second.weight).add_(x)
        return x

    skips = [way.conv(x, model.head.weight)]
    for encoder, down in zip(model.encoders, model.downs, strict=True):
        skips.append(way.conv(stage(encoder, skips[-1]), down.weight, 2))
    x = stage(model.body, skips[-1])
    for up, decoder in zip(model.ups[::-1], model.decoders[::-1], strict=True):
        x = x + skips.pop()
        if model.config["scale_kernel"] == 3:
            x = way.shuffle(way.conv(x, up.weight))
        else:
            x = functional.conv_transpose2d(x, up.weight, stride=2)
        x = stage(decoder, x)
    return way.conv(x + skips.pop(), model.tail.weight)
