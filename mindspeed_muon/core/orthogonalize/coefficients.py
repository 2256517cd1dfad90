"""Newton-Schulz coefficient tables, and what makes one sound.

A row (a, b, c) takes each singular value σ of the normalised matrix, which lies in [0, 1], to aσ + bσ³ + cσ⁵.
Those with a name have the values of NVIDIA's Emerging-Optimizers.
"""

from functools import lru_cache

Row = tuple[float, float, float]
Coefficients = tuple[Row, ...]


def _on_smaller_input(row: Row, divisor: float) -> Row:
    a, b, c = row
    return a / divisor, b / divisor**3, c / divisor**5


_SIMPLE: Coefficients = ((3.4445, -4.7750, 2.0315),)

_TABLES: dict[str, Coefficients] = {
    "simple": _SIMPLE,
    "quintic": (
        (4.0848, -6.8946, 2.9270),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ),
    "aol": (
        _on_smaller_input((4.0098, -7.0585, 2.4635), 1.2),  # as published, it turns σ above 0.88 negative
        (3.4585, -5.5479, 2.5959),
        (2.7573, -3.2939, 1.4254),
        (2.7215, -3.0494, 1.3169),
    ),
    "polar_express": (  # arXiv 2505.16932
        (8.2051, -22.9019, 16.4607),
        (4.0664, -2.8612, 0.5184),
        (3.9096, -2.8234, 0.5250),
        (3.2856, -2.4153, 0.4853),
        (2.2779, -1.6198, 0.3985),
        (1.8726, -1.2307, 0.3585),
        (1.8564, -1.2132, 0.3568),
        (1.8750, -1.2500, 0.3750),
    ),
    "cans": (  # arXiv 2506.10935
        (8.4703, -25.1081, 18.6293),
        (4.1828, -3.1087, 0.5806),
        (3.9619, -2.9541, 0.5630),
        (3.2866, -2.4647, 0.5074),
        (2.2737, -1.6447, 0.4162),
    ),
    "deepseekv4": _SIMPLE * 8 + ((2.0, -1.5, 0.5),) * 2,
}

ADAMUON: Coefficients = (
    (3.8623, -8.1113, 4.8906),
    (3.6474, -6.5244, 3.3818),
    (3.7099, -6.3466, 3.1357),
    (3.9248, -6.2353, 2.8378),
    (2.6142, -2.9580, 1.1347),
    (2.1210, -1.7900, 0.6660),
)

NANOCHAT: Coefficients = (  # Polar Express for five steps, with a safety margin
    (8.156554524902461, -22.48329292557795, 15.878769915207462),
    (4.042929935166739, -2.808917465908714, 0.5000178451051316),
    (3.8916678022926607, -2.772484153217685, 0.5060648178503393),
    (3.285753657755655, -2.3681294933425376, 0.46449024233003106),
    (2.3465413258596377, -1.7097828382687081, 0.42323551169305323),
)


_GRID = [index / 1000 for index in range(1, 1001)]
_LARGEST_RESULT = 2.05  # the first rows of Polar Express reach 2
_LARGEST_BIAS = 0.4  # one step of the classic cubic iteration, the weakest in use, has 0.375
_HALF_ROUNDING = 1.001  # by how much a step in fp16 or TF32 may overshoot


def usual_steps(name: str) -> int:
    """For a table that is named without a number of steps: all of its rows, and five at least."""
    return max(5, len(_TABLES[name]))


def coefficients(name: str, steps: int) -> Coefficients:
    """(a, b, c) for each step. Past its end a table repeats its last row: a first row would send σ = 1 far from 1."""
    table = _TABLES[name]
    return (table + table[-1:] * steps)[:steps]


@lru_cache(maxsize=64)
def why_unsound(table: Coefficients) -> str | None:
    """What the table does to some σ in [0, 1] that makes its result no estimate of U Vᵀ."""
    values, least_error = _GRID, 0.5
    for step, row in enumerate(table, start=1):
        values = [_apply(row, value) for value in values]
        for start, value in zip(_GRID, values, strict=True):
            if value <= 0 or value > (_LARGEST_RESULT if step == len(table) else 100):
                return f"by step {step} it takes a singular value of {start:g} to {value:.3g}"
        error = sum(abs(value - 1) for value in values) / len(values)
        least_error = min(least_error, error)
    mean = sum(values) / len(values)
    if error > least_error + 0.25:
        return f"its last steps move the singular values away from 1, to {mean:.2g} on average"
    if values[0] <= _GRID[0]:
        return f"it does not raise small singular values: {_GRID[0]:g} becomes {values[0]:.3g}"
    if abs(mean - 1) > _LARGEST_BIAS:
        return f"it takes the singular values to {mean:.2g} on average, not to 1"
    return None


@lru_cache(maxsize=64)
def needs_fp32(table: Coefficients) -> bool:
    """Whether rounding to 11 bits can push σ past the interval that the next row is made for, as it does in `cans`."""
    return _largest_result(table, _HALF_ROUNDING) > 1.01 * _largest_result(table, 1)


def _largest_result(table: Coefficients, overshoot: float) -> float:
    largest = 1.0
    for row in table:
        largest = min(100, max(abs(_apply(row, overshoot * largest * fraction)) for fraction in _GRID))
    return largest


def _apply(row: Row, value: float) -> float:
    a, b, c = row
    return value * (a + value**2 * (b + c * value**2))
