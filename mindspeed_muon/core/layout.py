"""Where parameters lie in a communication buffer, given their owners."""

from collections.abc import Sequence

from mindspeed_muon.core.ownership import Share

WEIGHT_ALIGNMENT = 256  # elements: in bf16, the 512 bytes that Ascend wants; CUDA wants 128


def lay_out(plan: Sequence[tuple[Share, ...]], alignment: int = 1) -> tuple[list[int], list[Share]]:
    """Place parameters in one flat buffer, owner by owner. Returns their offsets, and each owner's stretches.

    One stretch is one collective, so their number follows the owners in a bucket and not its parameters.
    """
    offsets = [0] * len(plan)
    stretches: list[Share] = []
    for index in sorted(range(len(plan)), key=lambda index: (len(plan[index]) > 1, plan[index][0].rank)):
        end = stretches[-1].stop if stretches else 0
        offset = offsets[index] = end + -end % alignment
        for rank, start, stop in plan[index]:
            if stretches and stretches[-1].rank == rank:
                stretches[-1] = stretches[-1]._replace(stop=offset + stop)
            else:
                stretches.append(Share(rank, offset + start, offset + stop))
    return offsets, stretches
