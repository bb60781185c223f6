"""What a job tells its caller about what it did."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Outcome:
    """Attributes:
    sigma: the noise level used, in the data's own units; its typical value where it varies.
    source: where that came from, such as "given" or "measured".
    unchanged: if no value was changed, the reason.
    """

    sigma: float
    source: str
    unchanged: str | None = None


Report = Callable[[Outcome], None]


def tell(report: Report | None, outcome: Outcome) -> None:
    """Calls `report`. Without one, warns if data was left unchanged though no sigma was given."""
    if report is not None:
        report(outcome)
    elif outcome.unchanged and outcome.source != "given":
        warnings.warn(f"the data is unchanged: {outcome.unchanged}", stacklevel=3)
