"""What to install, where a command needs more than torch."""

import importlib.util

_EXTRA = 'run pip install ".[megatron]" in a clone of mindspeed_muon'
NO_MEGATRON = f"Megatron is not installed; {_EXTRA}, or put a Megatron-LM checkout on PYTHONPATH"


def has_megatron() -> bool:
    return importlib.util.find_spec("megatron") is not None


def require_megatron() -> None:
    """Before any rank is started, so that it is said once."""
    if not has_megatron():
        raise ValueError(NO_MEGATRON)


def advice(error: ModuleNotFoundError) -> str:
    """For a Megatron that came without the extra, and so without the packages that it does not declare."""
    return f"{error}; {_EXTRA}, which brings what Megatron needs"
