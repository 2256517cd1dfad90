"""A stand-in torch_npu and torchair, so that the real MindSpeed imports on a CPU. Turn CPU mode on first.

Every name resolves, and calling one that is not defined here raises.
"""

import importlib
import importlib.abc
import importlib.machinery
import sys
from types import ModuleType, SimpleNamespace

import torch


class _Anything(ModuleType):
    def __getattr__(self, name):
        if name.startswith("_") or (self.__name__ == "torch_npu" and not name.startswith(("npu", "profiler"))):
            raise AttributeError(name)
        return _Anything(f"{self.__name__}.{name}")

    def __call__(self, *args, **kwargs):
        if self.__name__.startswith("torchair"):  # graph-mode decorators, applied at import
            return lambda function: function
        raise NotImplementedError(f"{self.__name__} needs an NPU")


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in ("torch_npu", "torchair"):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return _Anything(spec.name)

    def exec_module(self, module):
        module.__file__ = __file__


def install():
    sys.meta_path.append(_Finder())
    torch_npu = importlib.import_module("torch_npu")
    torch.npu = torch_npu.npu = sys.modules["torch_npu.npu"] = torch.cuda
    torch.Tensor.npu = lambda tensor, *args, **kwargs: tensor
    torch_npu.unsupported_dtype = []
    torch_npu._C = SimpleNamespace(_distributed_c10d=SimpleNamespace(ProcessGroupHCCL=SimpleNamespace(Options=object)))
    importlib.import_module("torch_npu.utils.collect_env").get_cann_version = lambda *args, **kwargs: "8.3.RC1"
