"""Changing a module just after its import, without being the one who imports it."""

import importlib.abc
import importlib.machinery
import sys
from collections.abc import Callable, Sequence
from typing import Any

Callback = Callable[[Any], None]


class _AfterImport(importlib.abc.MetaPathFinder):
    def __init__(self) -> None:
        self.callbacks: dict[str, list[Callback]] = {}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: Any = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name in self.callbacks else None
        if spec is not None and spec.loader is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_then_call(module: Any) -> None:
                execute(module)
                for callback in self.callbacks[name]:
                    callback(module)

            loader.exec_module = execute_then_call
        return spec


_FINDER = _AfterImport()  # one for all callers: Python stops at the first finder that knows a module


def after_import(callbacks: dict[str, Callback]) -> None:
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
    for name, callback in callbacks.items():
        _FINDER.callbacks.setdefault(name, []).append(callback)
        if name in sys.modules:
            callback(sys.modules[name])
