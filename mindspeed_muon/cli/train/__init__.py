"""Train a byte-level GPT with megatron.core, through the same feature, flags and patches as a launch script."""

import sys
from argparse import Namespace

from mindspeed_muon.cli import capacity, installed, ranks
from mindspeed_muon.cli.parser import Parser
from mindspeed_muon.cli.train.arguments import add_arguments, complete, idle_flags
from mindspeed_muon.cli.train.memory import SIZES, least_bytes
from mindspeed_muon.cli.train.text import Text
from mindspeed_muon.core.device import available_device_type
from mindspeed_muon.notices import notify
from mindspeed_muon.plugin import mindspeed
from mindspeed_muon.plugin.install import install


def main(flags: list[str]) -> int:
    parser = Parser("train", __doc__, flags)
    add_arguments(parser)
    args = parser.parse_args(list(map(str, flags)))
    try:
        world_size = ranks.world_size(args.nproc_per_node)
        complete(args, world_size)
        Text.load(args)
        capacity.require(SIZES, least_bytes(args, available_device_type()), world_size)
        installed.require_megatron()
    except (ValueError, AssertionError) as error:
        parser.error(str(error))
    for flag, reason in idle_flags(args, flags).items():
        notify(f"{flag} changes nothing {reason}")
    return ranks.run(_train, args, world_size)


def switch_on(args: Namespace) -> None:
    """Take the arguments through the feature's hooks, as a host does."""
    sys.argv[1:] = ["--optimizer", args.optimizer, "--transformer-impl", "local"]  # all that a host may read there
    feature = install()
    feature.pre_validate_args(args)
    feature.post_validate_args(args)
    feature.validate_args(args)
    mindspeed.stand_in_for_megatrons_arguments(args)


def _train(args: Namespace, device_type: str) -> int:
    try:
        switch_on(args)
    except RuntimeError as error:  # the wrong Megatron
        print(f"mindspeed-muon train: {error}", file=sys.stderr)
        return 1
    from mindspeed_muon.cli.train.compare import compare  # Megatron may be imported only now
    from mindspeed_muon.cli.train.loop import train
    from mindspeed_muon.mcore.checkpoint.header import CheckpointError

    if args.compare:
        compare(args)
        return 0
    try:
        train(args, device_type)
    except CheckpointError as error:
        print(f"mindspeed-muon train: {error}", file=sys.stderr)
        return 1
    return 0
