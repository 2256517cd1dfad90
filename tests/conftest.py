import typing

import pytest
import torch
import typing_extensions

from tests.support.pool import TEST_DEVICE, Pool, RankFailure

torch.set_num_threads(1)
vars(typing).setdefault("override", typing_extensions.override)  # all that newer Megatrons need of Python 3.12


@pytest.fixture(scope="module")
def ranks():
    """`ranks(size, function, ...)` calls a module-level function on that many real ranks, and lists the results."""
    yield from _pools(TEST_DEVICE)


@pytest.fixture(scope="module", params=["strict-cuda", "strict-npu"] if TEST_DEVICE == "cpu" else [TEST_DEVICE])
def device_ranks(request):
    """As `ranks`, on an accelerator. On a simulated one, whatever it finds fails the call."""
    yield from _pools(request.param)


def _pools(device):
    pools = {}

    def run(size, function, *args, **kwargs):
        if size in pools and pools[size].is_worn():
            pools.pop(size).close()
        if size not in pools:
            pools[size] = Pool(size, device)
        try:
            return pools[size].run(function, args, kwargs)
        except RankFailure:
            pools.pop(size).close()
            raise

    run.device_type, run.is_simulated = device.removeprefix("strict-"), device.startswith("strict-")
    yield run
    for pool in pools.values():
        pool.close()
