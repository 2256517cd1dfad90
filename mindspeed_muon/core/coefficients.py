"""Newton-Schulz coefficient tables. Those with a name have the values of NVIDIA's Emerging-Optimizers."""

Coefficients = tuple[tuple[float, float, float], ...]

_SIMPLE: Coefficients = ((3.4445, -4.7750, 2.0315),)

_CYCLING: dict[str, Coefficients] = {
    "simple": _SIMPLE,
    "quintic": (
        (4.0848, -6.8946, 2.9270),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ),
    "aol": (
        (4.0098, -7.0585, 2.4635),
        (3.4585, -5.5479, 2.5959),
        (2.7573, -3.2939, 1.4254),
        (2.7215, -3.0494, 1.3169),
    ),
}

_CONVERGING: dict[str, Coefficients] = {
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


def needs_fp32(table: Coefficients) -> bool:
    """`cans` keeps no margin above its interval: rounding to 11 bits or fewer sends low-rank input to infinity."""
    return table[0] == _CONVERGING["cans"][0]


def coefficients(name: str, steps: int) -> Coefficients:
    """(a, b, c) for each step. Past its end a table either starts again or repeats its last row."""
    if name in _CYCLING:
        return (_CYCLING[name] * steps)[:steps]
    table = _CONVERGING[name]
    return (table + table[-1:] * steps)[:steps]
