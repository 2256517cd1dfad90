"""Where a device computes otherwise than a CPU, as read from its sources. docs/devices.md names them."""

import contextlib

import torch

from tests.support.strict.streams import now

_planted = {}


def compute(operator, args, kwargs):
    name = operator.__name__.partition(".")[0]
    quirk = _planted.get(name) or _QUIRKS[now.device.type].get(name)
    return quirk(operator, *args, **kwargs) if quirk else operator(*args, **kwargs)


@contextlib.contextmanager
def planted(**faults):
    """A faulty device. By an operator's name, a function that gets that operator and then its arguments."""
    _planted.update(faults)
    try:
        yield
    finally:
        _planted.clear()


def _with_cudas_nan(operator, targets, *args, **kwargs):
    """Every NaN that CUDA computes has all bits set but the sign."""
    operator(targets, *args, **kwargs)
    for target in targets:
        if target.dtype == torch.float32:
            target.view(torch.int32).masked_fill_(target.isnan(), 0x7FFFFFFF)


def _copy_through_fp32(operator, targets, *args, **kwargs):
    """So 16-bit integers that pose as floats lose their bits."""
    operator(targets, *args, **kwargs)
    for target in targets:
        if target.is_floating_point() and target.itemsize == 2:
            target.view(torch.int16).masked_fill_(target.isnan(), 0x7FFF)


def cast_ignoring_strides(operator, targets, sources, *args, **kwargs):
    """CANN 9.1 skips its check of the layout when the dtypes differ, and its kernel then writes one run."""
    for target, source in zip(targets, sources, strict=True):
        if target.dtype == source.dtype:
            target.copy_(source)
        else:
            target.as_strided((target.numel(),), (1,)).copy_(source.reshape(-1))


def baddbmm_rounding_each_term(_, addend, left, right, *, beta=1, alpha=1, out=None):
    """Ascend rounds the scaled addend and the product, each on its own, before it adds them."""
    wide = torch.promote_types(left.dtype, torch.float32)
    product = torch.bmm(left.to(wide), right.to(wide)).to(left.dtype)
    return torch.add(beta * addend if beta else torch.zeros_like(product), product, alpha=alpha, out=out)


_QUIRKS = {
    "cuda": {
        "_foreach_lerp_": _with_cudas_nan,
        "_foreach_addcmul_": _with_cudas_nan,
        "_foreach_copy_": _copy_through_fp32,
    },
    "npu": {"_foreach_copy_": cast_ignoring_strides, "baddbmm": baddbmm_rounding_each_term},
}
