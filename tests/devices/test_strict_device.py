"""Each rule of the simulated device fires on a planted bug, and on nothing once that is mended."""

import pytest
import torch
import torch.distributed as dist

from tests.support import pool, strict


def ones(*shape, **options):
    return torch.ones(shape or (8,), device=pool.DEVICE, **options)


def missing_device(mended):
    ones() + torch.ones(8, device=pool.DEVICE if mended else None)


def cpu_generator(mended):
    ones().normal_(generator=None if mended else torch.Generator())


def cpu_tensor_in_a_collective(mended):
    dist.all_reduce(ones() if mended else torch.ones(8))


def strided_tensor_in_a_collective(mended):
    dist.all_reduce(ones(8, 8) if mended else ones(8, 8).T)


def int16_in_a_collective(mended):
    bits = ones(dtype=torch.int16)
    try:
        dist.broadcast(bits.view(torch.uint8) if mended else bits, 0)
    except RuntimeError:  # gloo has none either
        assert not mended


def device_tensor_in_an_object(mended):
    dist.all_gather_object([None] * dist.get_world_size(), ones().cpu() if mended else ones())


def targets_of_two_dtypes(mended):
    targets = [ones(dtype=torch.bfloat16), ones(dtype=torch.bfloat16 if mended else torch.float32)]
    torch._foreach_copy_(targets, [ones(), ones()])


def result_read_before_the_wait(mended):
    work = dist.all_reduce(total := ones(), async_op=True)
    if mended:
        work.wait()
    total.sum()


def input_reused_before_the_wait(mended):
    work = dist.all_to_all_single(ones(), sent := ones(), async_op=True)
    if mended:
        work.wait()
    sent.zero_()


def side_stream_that_does_not_wait(mended):
    side, tensor = torch.cuda.Stream(), ones()
    if mended:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        tensor.add_(1)
    torch.cuda.current_stream().wait_stream(side)


def download_read_too_early(mended):
    pinned = torch.empty(8, pin_memory=True).copy_(ones(), non_blocking=True)
    if mended:
        torch.cuda.synchronize()
    pinned.sum()


def memory_freed_under_a_copy(mended):
    side, tensor, pinned = torch.cuda.Stream(), ones(), torch.empty(8, pin_memory=True)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        pinned.copy_(tensor, non_blocking=True)
    if mended:
        tensor.record_stream(side)
    del tensor
    ones()


BUGS = {
    missing_device: "mixed: add is given a CPU tensor",
    cpu_generator: "mixed: normal_ is given a CPU generator",
    cpu_tensor_in_a_collective: "collective: allreduce_ is given a CPU tensor",
    strided_tensor_in_a_collective: "collective: allreduce_ is given a strided tensor",
    int16_in_a_collective: "collective: broadcast_ is given int16",
    device_tensor_in_an_object: "collective: a tensor that is sent as an object",
    targets_of_two_dtypes: "dtype: _foreach_copy_",
    result_read_before_the_wait: "race: sum on the default stream has not waited for a collective",
    input_reused_before_the_wait: "race: zero_ on the default stream has not waited for a collective",
    side_stream_that_does_not_wait: "race: add_ on a side stream has not waited for the default stream",
    download_read_too_early: "race: sum on the CPU has not waited for the default stream",
    memory_freed_under_a_copy: "race: it may be given memory that a side stream still uses",
}


def _faults(bug, mended):
    bug(mended)
    return strict.take_faults()


@pytest.mark.parametrize("bug", BUGS, ids=lambda bug: bug.__name__)
def test_a_planted_bug_is_found_with_its_line(simulated, bug):
    assert simulated(4, _faults, bug, mended=True) == [[]] * 4
    for (fault,) in simulated(4, _faults, bug, mended=False):
        assert fault.startswith("devices/test_strict_device.py:") and BUGS[bug] in fault


def _waits():
    tensor = ones()
    with strict.waits_during() as waits:
        (tensor + 1).sum(), torch.empty(8, pin_memory=True).copy_(tensor, non_blocking=True)
        tensor[0].item(), tensor.tolist(), tensor.cpu(), tensor.nonzero(), torch.ones(8).to(pool.DEVICE)
    return [wait.split()[-1] for wait in waits]


def test_each_wait_for_the_device_is_counted(simulated):
    assert simulated(4, _waits)[0] == ["_local_scalar_dense", "tolist", "download", "nonzero", "upload"]


def _oddities():
    weight = torch.zeros(2, 4, dtype=torch.bfloat16, device=pool.DEVICE)
    torch._foreach_copy_([weight[:, :2]], [ones(2, 2)])
    torch._foreach_lerp_([moment := ones()], [ones() * torch.nan], 0.5)
    ones().double()
    return {
        "unwritten memory is NaN": bool(torch.empty(4, device=pool.DEVICE).isnan().all()),
        "a strided cast is lost": weight.tolist() == [[1, 1, 1, 1], [0, 0, 0, 0]],
        "NaN has all bits set": moment.view(torch.int32)[0].item() == 0x7FFFFFFF,
        "no fp64": any("no fp64" in fault for fault in strict.take_faults()),
    }


def test_each_device_has_its_own_quirks(simulated):
    own = {"cuda": {"NaN has all bits set"}, "npu": {"a strided cast is lost", "no fp64"}}[simulated.device_type]
    assert {name for name, holds in simulated(4, _oddities)[0].items() if holds} == {"unwritten memory is NaN", *own}
