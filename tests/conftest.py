import typing

import pytest
import torch
import typing_extensions

from tests.support.pool import Pool, RankFailure

torch.set_num_threads(1)
vars(typing).setdefault("override", typing_extensions.override)  # all that newer Megatrons need of Python 3.12


@pytest.fixture(scope="module")
def ranks():
    """`ranks(size, function, ...)` calls a module-level function on that many real ranks, and lists the results."""
    pools = {}

    def run(size, function, *args, **kwargs):
        if size in pools and pools[size].is_worn():
            pools.pop(size).close()
        if size not in pools:
            pools[size] = Pool(size)
        try:
            return pools[size].run(function, args, kwargs)
        except RankFailure:
            pools.pop(size).close()
            raise

    yield run
    for pool in pools.values():
        pool.close()
