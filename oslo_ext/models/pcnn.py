"""The progressive CNN with a bilateral filter (Li, Zhu, Zhang, Yang and Chen, 2020)."""

from typing import Self

from torch import Tensor

from ..functional.bilateral import bilateral_filter
from .srcnn import SRCNN, DepthDenoiser
from .stored import SHIPPED

# Part of the architecture: every weight file was trained with it.
_MIDDLE_FILTER = (9, 2.0, 0.2)  # window, sigma_space, sigma_range in units of the noise


class PCNN(DepthDenoiser):
    """One SRCNN, the bilateral filter, and a second SRCNN that corrects the result.

    The first network is frozen: it is trained alone, beforehand. Unlike the paper's, the second one
    also sees the noisy input, so it can bring back what the first one or the filter removed.

    Args:
        first, second: the layers of each network: the paper's "3 + 5" is PCNN(3, 5).
        bilateral: whether the filter stands between them.
    """

    stored_as = "pcnn"

    def __init__(self, first: int = 5, second: int = 5, bilateral: bool = True) -> None:
        super().__init__()
        self.config = {"first": first, "second": second, "bilateral": bilateral}
        self.first, self.second = SRCNN(first).requires_grad_(False), SRCNN(second)
        self.bilateral = bilateral

    @classmethod
    def pretrained(cls, bilateral: bool = True) -> Self:
        """The paper's 5 + 5 network, or its twin that was trained without the filter."""
        return cls.load(SHIPPED / f"pcnn{'' if bilateral else '_without_bilateral'}.safetensors")

    @classmethod
    def for_sensors(cls) -> Self:
        """The shipped network after further training, on simulated depth sensors."""
        return cls.load(SHIPPED / "pcnn_for_sensors.safetensors")

    def denoise(self, noisy: Tensor) -> Tensor:
        return self.refine(self.first.denoise(noisy), noisy)

    def refine(self, estimate: Tensor, noisy: Tensor) -> Tensor:
        """All that follows the first network, whose result is `estimate`."""
        if self.bilateral:
            estimate = bilateral_filter(estimate, *_MIDDLE_FILTER)
        return self.second.correct(estimate, noisy)
