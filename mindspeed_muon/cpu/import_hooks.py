"""Changing a module just after its import, without being the one who imports it."""

import importlib.abc
import importlib.machinery
import sys
from collections.abc import Callable, Sequence
from typing import Any

Callback = Callable[[Any], None]


class _AfterImport(importlib.abc.MetaPathFinder):
    def __init__(self, callbacks: dict[str, Callback]) -> None:
        self._callbacks = callbacks

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: Any = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name in self._callbacks else None
        if spec is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_then_call(module: Any) -> None:
                execute(module)
                self._callbacks[name](module)

            loader.exec_module = execute_then_call
        return spec


def after_import(callbacks: dict[str, Callback]) -> None:
    sys.meta_path.insert(0, _AfterImport(callbacks))
    for name, callback in callbacks.items():
        if name in sys.modules:
            callback(sys.modules[name])
