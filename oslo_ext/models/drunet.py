"""SphereDRUNet (Fermanian, Maugey and Guillemot, ISMAR 2023)."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..functional.signals import batched, grid_of, shaped_like
from ..geometry.grid import Grid
from ..layers.conv import SphereConv2d, SphereConvTranspose2d, SphereSubpixelConv2d
from ..ops.recycling import recycled_signals
from ..ops.residual import ResidualBlocks
from ..torch_internals import has_hooks, is_watched
from .planar_names import spherical_form
from .stored import SHIPPED, StoredModel

PRETRAINED = {"compact": "sphere_drunet", "large": "sphere_drunet_large"}  # and their files


class ResidualBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = SphereConv2d(width, width, bias=False)
        self.second = SphereConv2d(width, width, bias=False)

    def forward(self, x: Tensor, grid: Grid) -> Tensor:
        return self.second(self.first(x, grid, relu=True), grid, residual=x)


class Stage(nn.ModuleList):
    def __init__(self, width: int, blocks: int) -> None:
        super().__init__(ResidualBlock(width) for _ in range(blocks))

    def forward(self, x: Tensor, grid: Grid) -> Tensor:
        if x.requires_grad and not torch.compiler.is_compiling() and self._is_plain():
            weights: list[Any] = [layer.weight for block in self for layer in block.children()]
            fit = weights and all(weight.dtype in (x.dtype, torch.float32) for weight in weights)
            if fit and not is_watched((x, *weights)):
                return ResidualBlocks.apply(grid, x, *weights)[-1]
        for block in self:
            x = block(x, grid)
        return x

    def _is_plain(self) -> bool:
        """Whether the blocks may go uncalled: they are as they were built."""
        return _are_unwatched(self) and all(
            type(layer) is SphereConv2d
            and (layer.kernel_size, layer.stride, layer.dilation) == ((3, 3), (1, 1), (1, 1))
            and (layer.groups, layer.corners) == (1, "zero")
            and layer.bias is None
            for block in self
            for layer in block.children()
        )


_KINDS = Stage, ResidualBlock, SphereConv2d, SphereConvTranspose2d, SphereSubpixelConv2d
_FORWARDS: dict[type, Any] = {kind: kind.forward for kind in (*_KINDS, nn.ModuleList)}


def _are_unwatched(parent: nn.Module) -> bool:
    """True if only our code runs in the modules below: none is hooked, patched or replaced."""
    return all(
        "forward" not in vars(module)
        and type(module).forward is _FORWARDS.get(type(module))
        and not has_hooks(module)
        for module in parent.modules()
        if module is not parent
    )


class SphereDRUNet(StoredModel):
    """A bias-free residual U-Net that is told the noise level. The defaults are the paper's.

    Args:
        channels: of the signal; the noise map is one more input.
        widths: channels at each scale, finest first.
        blocks: residual blocks in each stage: one number, or one for each scale.
        scale_kernel: 3 changes scale with 9-tap convolutions, strided on the way down and with a
            pixel-shuffle on the way up. 2 uses the planar DRUNet's cheaper 2x2 convolutions.
        residual: adds the input to the output, so that the layers predict the noise alone. That
            keeps fine detail exact in half precision.
    """

    stored_as = "sphere_drunet"

    def __init__(
        self,
        channels: int = 3,
        widths: Sequence[int] = (64, 128, 256, 512),
        blocks: int | Sequence[int] = 4,
        scale_kernel: int = 3,
        residual: bool = False,
    ) -> None:
        super().__init__()
        blocks = [blocks] * len(widths) if isinstance(blocks, int) else list(blocks)
        if not widths or len(blocks) != len(widths) or min(blocks) < 0:
            raise ValueError(f"give one count of blocks for each of the widths {widths}: {blocks}")
        if scale_kernel not in (2, 3):
            raise ValueError(f"scale_kernel must be 2 or 3, not {scale_kernel}")
        self.channels, self.residual = channels, residual
        self.config = {
            "channels": channels,
            "widths": list(widths),
            "blocks": blocks,
            "scale_kernel": scale_kernel,
            "residual": residual,
        }
        steps = list(pairwise(widths))
        upsampling = SphereSubpixelConv2d if scale_kernel == 3 else SphereConvTranspose2d
        self.head = SphereConv2d(channels + 1, widths[0], bias=False)
        self.encoders = nn.ModuleList(map(Stage, widths[:-1], blocks))
        self.downs = nn.ModuleList(
            SphereConv2d(fine, coarse, scale_kernel, stride=2, bias=False) for fine, coarse in steps
        )
        self.body = Stage(widths[-1], blocks[-1])
        self.ups = nn.ModuleList(
            upsampling(coarse, fine, scale_kernel, bias=False) for fine, coarse in steps
        )
        self.decoders = nn.ModuleList(map(Stage, widths[:-1], blocks))
        self.tail = SphereConv2d(widths[0], channels, bias=False)

    @classmethod
    def pretrained(cls, name: str = "compact") -> Self:
        """A shipped network: "compact", or "large", which does five times the arithmetic."""
        if name not in PRETRAINED:
            raise ValueError(f"the shipped networks are {' and '.join(PRETRAINED)}, not {name!r}")
        return cls.load(SHIPPED / f"{PRETRAINED[name]}.safetensors")

    @classmethod
    def default_for(cls, device: torch.device) -> Self:
        return cls.pretrained("large" if device.type == "cuda" else "compact")

    @classmethod
    def from_planar(cls, state_dict: Mapping[str, Tensor]) -> Self:
        """The network with the weights of a planar DRUNet, under KAIR's names, colour or grey."""
        config, tensors = spherical_form(state_dict)
        return cls.with_tensors(config, tensors)

    def forward(self, x: Tensor, sigma: float | Tensor, grid: Grid | None = None) -> Tensor:
        """Denoises (batch, channels, pixels). `sigma`, in the units of `x`, is a number, one for
        each sample, or a map (batch, 1, pixels)."""
        signal = batched(x)
        if signal.shape[1] != self.channels:
            raise ValueError(
                f"this network takes {self.channels} channels, but the signal {tuple(x.shape)} has "
                f"{signal.shape[1]}. Signals are (batch, channels, pixels)"
            )
        finest = grid_of(signal, grid)
        if finest.nside % 2 ** len(self.downs):
            raise ValueError(
                f"this network needs an nside that is a multiple of {2 ** len(self.downs)}, "
                f"not {finest.nside}"
            )
        features = torch.cat([signal.mT, _noise_map(sigma, signal).mT], 2).mT
        if signal.is_cpu and not (torch.is_grad_enabled() or torch.compiler.is_compiling()):
            with recycled_signals():
                features = self._u_net(features, finest)
        else:
            features = self._u_net(features, finest)
        out = self.tail(features, grid)
        return shaped_like(x, out + signal if self.residual else out)

    def _u_net(self, features: Tensor, grid: Grid) -> Tensor:
        """All but the last layer."""
        grids, skips = [grid], [self.head(features, grid)]
        for encoder, down in zip(self.encoders, self.downs, strict=True):
            skips.append(down(encoder(skips[-1], grids[-1]), grids[-1]))
            grids.append(grids[-1].coarser())
        needs_features = torch.is_grad_enabled() or torch.compiler.is_compiling()
        add = torch.add if needs_features or not _are_unwatched(self) else Tensor.add_
        features = self.body(skips[-1], grids.pop())
        for up, decoder in zip(self.ups[::-1], self.decoders[::-1], strict=True):
            features = up(add(features, skips.pop()), grids[-1])
            features = decoder(features, grids.pop())
        return add(features, skips.pop())


def _noise_map(sigma: float | Tensor, signal: Tensor) -> Tensor:
    batch, _, npix = signal.shape
    if not isinstance(sigma, Tensor):
        return signal.new_full((1, 1, 1), sigma).expand(batch, 1, npix)
    if sigma.shape == (batch,):
        sigma = sigma[:, None, None]
    elif sigma.dim() == 2:
        sigma = sigma[:, None]
    sizes = (1,) * (3 - sigma.dim()) + tuple(sigma.shape)
    if len(sizes) != 3 or sizes[0] not in (1, batch) or sizes[1] != 1 or sizes[2] not in (1, npix):
        raise ValueError(
            f"sigma must be a number, ({batch},) for each sample or ({batch}, 1, {npix}) for each "
            f"pixel, not {tuple(sigma.shape)}"
        )
    return sigma.to(signal).expand(batch, 1, npix)
