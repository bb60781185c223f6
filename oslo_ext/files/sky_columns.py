"""What the columns of a HEALPix table hold, as told by their names. Case does not matter."""

import re
from collections.abc import Sequence

_INTENSITY = ("I", "T", "TEMP", "TEMPERATURE", "INTENSITY", "SIGNAL")
_SIGNAL = re.compile(
    rf"{'|'.join(_INTENSITY)}|[QU]|[IQU][-_](STOKES(_INP)?|POLARI[SZ]ATION)", re.IGNORECASE
)
_HITS = re.compile(r"N_?OBS|(N_?)?HITS?", re.IGNORECASE)
# The power that turns a column with this word in its name into a variance.
_POWERS = {"VAR": 1, "VARIANCE": 1, "COV": 1, "IVAR": -1, "INVVAR": -1} | dict.fromkeys(
    ("SIGMA", "ERR", "ERROR", "SERROR", "RMS", "STD", "STDEV"), 2
)


def signal_columns(names: Sequence[str]) -> list[str]:
    return [name for name in names if _SIGNAL.fullmatch(name)]


def hits_column(names: Sequence[str]) -> str | None:
    return next((name for name in names if _HITS.fullmatch(name)), None)


def _stokes(name: str) -> str | None:
    """I, Q or U."""
    if not _SIGNAL.fullmatch(name):
        return None
    return name[0].upper() if name[0] in "QUqu" else "I"


def polarised_pair(column: str, names: Sequence[str]) -> list[str] | None:
    """Q and U, if `column` is one of them and the other is there."""
    if _stokes(column) not in ("Q", "U"):
        return None
    by_upper = {name.upper(): name for name in names}
    pair = [letter + column[1:].upper() for letter in "QU"]
    return [by_upper[name] for name in pair] if set(pair) <= set(by_upper) else None


def variance_column(column: str, names: Sequence[str]) -> tuple[str, int] | None:
    """The column that states the noise of `column`, and the power that makes it a variance.

    It is named as II_COV, Q_RMS or ERR_TEMP are. A bare word, such as SIGMA, is the intensity's.
    """
    stokes = _stokes(column)
    stems = [column.upper()]
    if stokes == "I":
        stems += [*_INTENSITY, "II", "TT", ""]
    elif stokes:
        stems += [stokes, 2 * stokes]
    by_upper = {name.upper(): name for name in names if name != column}
    for stem in stems:
        for word, power in _POWERS.items():
            for candidate in f"{stem}_{word}", f"{word}_{stem}":
                if name := by_upper.get(candidate.strip("_")):
                    return name, power
    return None
