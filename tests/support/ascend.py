"""What Ascend's libraries do differently, as read from their sources."""

import torch
from torch.overrides import TorchFunctionMode


class UnfusedProducts(TorchFunctionMode):
    """`baddbmm` rounds the scaled addend and the product, each on its own, before it adds them."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.baddbmm:
            addend, left, right = args
            product = torch.bmm(left.float(), right.float()).to(left.dtype)
            return torch.add(
                kwargs.get("beta", 1) * addend, product, alpha=kwargs.get("alpha", 1), out=kwargs.get("out")
            )
        return function(*args, **kwargs)


def load_of_torch_npu_7(file, *args, real=torch.load, **options):
    if options.get("mmap") and not isinstance(file, str):
        raise TypeError("only a str can be mapped")
    return real(file, *args, **options)
