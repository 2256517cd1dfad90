"""Replacing a function of the host, also where `from module import name` has made copies of it."""

import sys
from types import ModuleType


def replace_everywhere(name: str, original: object, replacement: object) -> None:
    for module in list(sys.modules.values()):
        if isinstance(module, ModuleType) and vars(module).get(name) is original:
            setattr(module, name, replacement)
