"""The kinds of value that a setting may hold."""

import math
import re
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, NamedTuple


def is_finite(value: Any) -> bool:
    try:
        return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    except OverflowError:  # an integer too large for a float
        return False


class Values(NamedTuple):
    """What a setting may hold."""

    described: str
    accepts: Callable[[Any], bool]
    plain: Callable[[Any], Any]  # to Python's own type: a NumPy number in a checkpoint would keep it from loading
    choices: tuple[str, ...] = ()


def one_of(*choices: str) -> Values:
    return Values(f"one of {', '.join(choices)}", choices.__contains__, str, choices)


def integer_from(least: int) -> Values:
    def accepts(value: Any) -> bool:
        return is_finite(value) and isinstance(value, Integral) and int(value) >= least

    return Values(f"an integer of {least} or more", accepts, int)


SWITCH = Values("True or False", lambda value: isinstance(value, bool), bool)
POSITIVE = Values("a finite number above 0", lambda value: is_finite(value) and value > 0, float)
NON_NEGATIVE = Values("a number of 0 or more", lambda value: is_finite(value) and value >= 0, float)
FRACTION = Values("a number from 0 up to, but not including, 1", lambda v: is_finite(v) and 0 <= v < 1, float)
EXPONENT = Values("0 to 1", lambda value: is_finite(value) and 0 <= value <= 1, float)
SHARE = Values("a number above 0, and at most 1", lambda value: is_finite(value) and 0 < value <= 1, float)
MEBIBYTES = Values("a number above 0, and at most 1e12", lambda value: is_finite(value) and 0 < value <= 1e12, float)
STEP_COUNT = Values("an integer from 1 to 1000", lambda value: integer_from(1).accepts(value) and value <= 1000, int)
PATTERNS = Values(
    "a list of name patterns", lambda v: isinstance(v, list | tuple) and all(isinstance(p, str) for p in v), tuple
)
DECLARATIONS = Values(
    "words of the form PATTERN=ROWS,ROWS or PATTERN=ROWS,ROWS/GROUPS",
    lambda v: PATTERNS.accepts(v) and all(re.fullmatch(r".+=[1-9]\d*(,[1-9]\d*)*(/[1-9]\d*)?", word) for word in v),
    tuple,
)
