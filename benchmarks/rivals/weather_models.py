"""The models of model_speed.py, with random weights and inputs, in NVIDIA's face layout."""

from typing import Any

import torch
from rivals.convolutions import HEALPixPadding
from torch import Tensor, nn
from torch.nn import functional

from oslo_ext import Grid, SphereConv2d


def dlwp(nside: int, batch: int, channels_last: bool) -> tuple[nn.Module, list[Any]]:
    """physicsnemo's own DLWP-HEALPix, and its arguments for one pass through the network."""
    from omegaconf import OmegaConf
    from physicsnemo.models import dlwp_healpix

    def part(name: str, **arguments: Any) -> dict[str, Any]:
        return {"_target_": f"physicsnemo.models.dlwp_healpix.layers.{name}", **arguments}

    gelu = {"_target_": "physicsnemo.nn.CappedGELU", "cap_value": 10}
    shared = {"conv_block": part("ConvNeXtBlock", activation=gelu), "_recursive_": False}
    encoder = part(
        "UNetEncoder",
        down_sampling_block=part("HEALPixAvgPool"),
        n_channels=[136, 68, 34],
        dilations=[1, 2, 4],
        **shared,
    )
    decoder = part(
        "UNetDecoder",
        up_sampling_block=part("TransposedConvUpsample", activation=gelu),
        output_layer=part("BasicConvBlock", kernel_size=1),
        recurrent_block=part("ConvGRUBlock"),
        n_channels=[34, 68, 136],
        dilations=[4, 2, 1],
        **shared,
    )
    model = dlwp_healpix.HEALPixRecUNet(
        OmegaConf.create(encoder),
        OmegaConf.create(decoder),
        input_channels=7,
        output_channels=7,
        n_constants=2,
        decoder_input_channels=1,
        input_time_dim=2,
        output_time_dim=2,
        presteps=0,
        enable_nhwc=channels_last,
    )
    shapes = (batch, 12, 2, 7), (batch, 12, 2, 1), (12, 2)
    return model, [[torch.randn(*shape, nside, nside) for shape in shapes]]


def with_gathered_padding(model: nn.Module, nside: int, batch: int) -> nn.Module:
    """Puts a gather in place of each of DLWP's paddings, which slice and concatenate."""
    for pair in list(model.modules()):
        if isinstance(pair, nn.Sequential) and type(pair[0]).__name__ == "HEALPixPadding":
            width = pair[0].p  # the dilation, which doubles whenever nside halves
            pair[0] = HEALPixPadding(nside // width, width, batch)
    return model


class OnFaces(nn.Sequential):
    """Planar layers on a (B, C, T, N) signal in "pad_xy" order."""

    def forward(self, x: Tensor) -> Tensor:
        batch, channels, steps, npix = x.shape
        nside = round((npix / 12) ** 0.5)
        faces = x.permute(0, 2, 3, 1).reshape(-1, nside, nside, channels).permute(0, 3, 1, 2)
        out = super().forward(faces).permute(0, 2, 3, 1)
        return out.reshape(batch, steps, -1, out.shape[3]).permute(0, 3, 1, 2)


def _conv(ins: int, outs: int, nside: int, batch: int) -> OnFaces:
    return OnFaces(HEALPixPadding(nside, 1, batch), nn.Conv2d(ins, outs, 3))


class Block(nn.Module):
    """A diffusion U-Net's residual block on a grid of `nside`, which `resample` may lead to."""

    def __init__(
        self,
        ins: int,
        outs: int,
        nside: int,
        batch: int,
        resample: nn.Module | None = None,
        attention: bool = False,
    ) -> None:
        super().__init__()
        self.resample = nn.Identity() if resample is None else OnFaces(resample)
        self.norm0, self.conv0 = nn.GroupNorm(32, ins), _conv(ins, outs, nside, batch)
        self.norm1, self.conv1 = nn.GroupNorm(32, outs), _conv(outs, outs, nside, batch)
        self.shift = nn.Linear(UNet.EMBEDDING, outs)
        self.skip = nn.Identity() if ins == outs and resample is None else nn.Conv2d(ins, outs, 1)
        self.qkv = None
        if attention:
            self.qkv = nn.Sequential(nn.GroupNorm(32, outs), nn.Conv2d(outs, 3 * outs, 1))
            self.project = nn.Conv2d(outs, outs, 1)

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        hidden = self.conv0(self.resample(functional.silu(self.norm0(x))))
        hidden = self.norm1(hidden + self.shift(embedding)[..., None, None])
        x = (self.conv1(functional.silu(hidden)) + self.skip(self.resample(x))) * 0.5**0.5
        if self.qkv is None:
            return x
        query, key, value = self.qkv(x).permute(0, 2, 3, 1).contiguous().chunk(3, 3)
        attended = functional.scaled_dot_product_attention(query, key, value)
        return (self.project(attended.permute(0, 3, 1, 2)) + x) * 0.5**0.5


class UNet(nn.Module):
    """cBottle's shapes: 128 channels, 256 on three coarser grids, and attention on the last."""

    CHANNELS, WIDTHS, EMBEDDING = 45, (128, 256, 256, 256), 512

    def __init__(self, nside: int, batch: int, blocks: int) -> None:
        super().__init__()
        width, last = self.WIDTHS[0], len(self.WIDTHS) - 1
        self.head = _conv(self.CHANNELS, width, nside, batch)
        self.encoder, self.middle, self.decoder = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        skips = [width]
        for level, outs in enumerate(self.WIDTHS):
            side = nside >> level
            if level:
                self.encoder.append(Block(width, width, side, batch, nn.AvgPool2d(2)))
                skips.append(width)
            for _ in range(blocks):
                self.encoder.append(Block(width, outs, side, batch, attention=level == last))
                skips.append(width := outs)
        self.middle.extend(Block(width, width, side, batch, attention=a) for a in (True, False))
        for level, outs in reversed(list(enumerate(self.WIDTHS))):
            side = nside >> level
            if level < last:
                self.decoder.append(Block(width, width, side, batch, nn.Upsample(scale_factor=2)))
            for index in range(blocks + 1):
                attention = (level, index) == (last, blocks)
                self.decoder.append(Block(width + skips.pop(), outs, side, batch, None, attention))
                width = outs
        tail = _conv(width, self.CHANNELS, nside, batch)
        self.tail = nn.Sequential(nn.GroupNorm(32, width), nn.SiLU(), tail)

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        skips = [self.head(x)]
        for block in self.encoder:
            skips.append(block(skips[-1], embedding))
        x = skips[-1]
        for block in self.middle:
            x = block(x, embedding)
        for block in self.decoder:
            if block.norm0.num_channels > x.shape[1]:
                x = torch.cat([x, skips.pop()], 1)
            x = block(x, embedding)
        return self.tail(x)


def unet(nside: int, batch: int, blocks: int) -> tuple[nn.Module, list[Any]]:
    """On pad+conv, and its arguments."""
    model = UNet(nside, batch, blocks).to(memory_format=torch.channels_last)
    x = torch.randn(batch, 1, 12 * nside**2, UNet.CHANNELS).permute(0, 3, 1, 2)
    return model, [x, torch.randn(batch, UNet.EMBEDDING)]


def on_sphere_layers(model: nn.Module) -> nn.Module:
    """Puts SphereConv2d, which takes (B, C, T, N), in place of each padding and convolution."""
    for parent in list(model.modules()):
        for name, pair in parent.named_children():
            if isinstance(pair, OnFaces) and isinstance(pair[0], HEALPixPadding):
                conv, grid = pair[1], Grid(pair[0].nside, "pad_xy")
                layer = SphereConv2d(conv.in_channels, conv.out_channels, corners="fill", grid=grid)
                layer.load_state_dict({"weight": conv.weight.flip(-1, -2).mT, "bias": conv.bias})
                setattr(parent, name, layer.to(conv.weight.device))
    return model
