"""Tests for an accelerator. The cases need no pytest, so that scripts/gpu_report.py can run them on a bare machine."""


def name_of(case):
    return " ".join([case.func.__name__.replace("_", " "), *map(str, case.args)])
