"""How the tensors of the published planar DRUNet map onto SphereDRUNet's."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor


def spherical_form(planar: Mapping[str, Tensor]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """SphereDRUNet's arguments, and float32 copies of the tensors under its names."""
    left = {name.removeprefix("module."): tensor for name, tensor in planar.items()}
    tensors: dict[str, Tensor] = {}

    def take(theirs: str, ours: str) -> Tensor:
        if f"{theirs}.weight" not in left:
            raise ValueError(f"these are not the weights of a planar DRUNet: no {theirs}.weight")
        tensors[f"{ours}.weight"] = left.pop(f"{theirs}.weight").detach().float().clone()
        return tensors[f"{ours}.weight"]

    def take_stage(theirs: str, first: int, ours: str) -> int:
        count = 0
        while f"{theirs}.{first + count}.res.0.weight" in left:
            take(f"{theirs}.{first + count}.res.0", f"{ours}.{count}.first")
            take(f"{theirs}.{first + count}.res.2", f"{ours}.{count}.second")
            count += 1
        return count

    widths, blocks = [len(take("m_head", "head"))], []
    while f"m_up{len(widths)}.0.weight" in left:
        scale, index = len(widths), len(widths) - 1
        blocks.append(take_stage(f"m_down{scale}", 0, f"encoders.{index}"))
        widths.append(len(take(f"m_down{scale}.{blocks[-1]}", f"downs.{index}")))
        take(f"m_up{scale}.0", f"ups.{index}")
        take_stage(f"m_up{scale}", 1, f"decoders.{index}")
    blocks.append(take_stage("m_body", 0, "body"))
    channels = len(take("m_tail", "tail"))
    if left:
        raise ValueError(f"a planar DRUNet has no tensor named {next(iter(left))}")
    return {"channels": channels, "widths": widths, "blocks": blocks, "scale_kernel": 2}, tensors
