"""How a network is optimised, whatever its data."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Recipe:
    """AdamW, which with no weight decay is Adam, or Muon.

    A new field needs a default that keeps the old behaviour, for old checkpoints resume with it.

    Attributes:
        steps: updates to make.
        seconds: if given, the run lasts this long whatever `steps` is, and the clock drives the
            schedule, so that the run still ends annealed. Such a run is not repeatable.
        halve_every: steps between halvings of the rate. None is a cosine decay to zero.
        mixed_precision: bfloat16 autocast, on GPUs that have it.
        cuda_graph: replays the whole step as one graph, on a single GPU.
        report_seconds: time spent on updates between validations, each with a checkpoint.
        muon_momentum: if given, the optimiser is Muon, and `betas` go unused.
    """

    steps: int
    learning_rate: float
    seconds: float | None = None
    warmup_steps: int = 0
    halve_every: int | None = None
    betas: tuple[float, float] = (0.9, 0.999)
    weight_decay: float = 0.0
    clip_norm: float = math.inf
    mixed_precision: bool = True
    cuda_graph: bool = True
    report_seconds: float = 60.0
    muon_momentum: float | None = None

    def __post_init__(self) -> None:
        for name in "steps", "learning_rate", "seconds", "halve_every":
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise ValueError(f"{name} must be positive and finite, not {value}")
        for name in "warmup_steps", "report_seconds":
            if not (value := getattr(self, name)) >= 0:
                raise ValueError(f"{name} must be 0 or more, not {value}")
        if not 0 <= (self.muon_momentum or 0) < 1:
            raise ValueError(f"muon_momentum must be from 0 to below 1, not {self.muon_momentum}")
        if not self.clip_norm > 0:
            raise ValueError(f"clip_norm must be positive, not {self.clip_norm}")

    def progress(self, step: int, seconds: float) -> float:
        """From 0 at the start to 1 at the end."""
        return min(step / self.steps if self.seconds is None else seconds / self.seconds, 1.0)

    def rate(self, step: int, seconds: float) -> float:
        peak = self.learning_rate * min((step + 1) / (self.warmup_steps + 1), 1.0)
        if self.halve_every is not None:
            return peak * 0.5 ** (step // self.halve_every)
        return peak * (1 + math.cos(math.pi * self.progress(step, seconds))) / 2
