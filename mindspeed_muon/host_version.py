"""Which Megatron releases we support."""

import importlib


def require_supported_megatron() -> None:
    try:
        version = importlib.import_module("megatron.core.package_info").__version__
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"mindspeed_muon needs megatron-core 0.12 here, and importing it failed ({error}): put a Megatron-LM "
            'core_v0.12.1 checkout on PYTHONPATH, or install this package with its extra, pip install ".[megatron]"'
        ) from error
    if version.split(".")[:2] != ["0", "12"]:
        raise RuntimeError(
            f"--optimizer muon: found Megatron {version}, but only 0.12.x is supported; check out core_v0.12.1"
        )
