"""When a step is checked, and what is said of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from mindspeed_muon.notices import notify


class SelfCheckError(RuntimeError):
    """The device or the network has got a step wrong. Every rank raises it."""

    fault = ""  # what went wrong, without what follows from it


# For each phase of a step, what to try.
MOMENTS = "moving the moments", "another version of torch or of the device's libraries, without the optional kernels"
PRODUCT = "a matrix product", "fp32 products, or other devices"
UPDATE = "the update", "fp32 products without the optional kernels, or whole parameters on each rank"
EXCHANGE = "the exchange between ranks", "another version of the collectives' library, or other nodes"
SCALAR_RULE = "the scalar rule", "another version of the fused AdamW, or of torch"
ROUNDING = "rounding the master into the weight", "another version of torch or of the device's libraries"
GATHER = "gathering the weights", "no overlap of the gather, and the same initial weights on all replicas"


@dataclass
class Findings:
    """Of one rank."""

    faults: list[str] = field(default_factory=list)
    matrices: int = 0
    others: int = 0
    has_moved: bool = False  # whether any gradient should have moved a weight

    def add_fault(self, name: str, phase: tuple[str, str], found: str) -> None:
        self.faults.append(f"{name} went wrong in {phase[0]}: {found}. Try {phase[1]}")


@dataclass
class Schedule:
    """The first step with a real update, the first after each load, and with an `interval` every such step."""

    interval: int | None = None  # 0 for never
    is_pending: bool = True
    failure: SelfCheckError | None = None

    def is_due(self, step: int) -> bool:
        """`step` counts from 1."""
        return self.interval != 0 and (self.is_pending or (self.interval is not None and step % self.interval == 0))

    def conclude(self, step: int, by_rank: Sequence[tuple[int, Findings]], switch: str) -> None:
        """With every rank's findings, on every rank. `switch` is how a user turns the check off."""
        if faults := [f"on rank {rank}, {fault}" for rank, findings in by_rank for fault in findings.faults]:
            more = f" ({len(faults) - 1} more faults were found)" if faults[1:] else ""
            self.failure = SelfCheckError(
                f"the self-check of step {step} failed{more}: {faults[0]}. The last checkpoint is not affected. "
                f"`mindspeed-muon check` tests the devices one feature at a time, and {switch} turns this check off"
            )
            self.failure.fault = faults[0]
        self.require_no_failure()
        if any(findings.has_moved for _, findings in by_rank):
            self.is_pending = False
            matrices, others = (sum(getattr(each, name) for _, each in by_rank) for name in ("matrices", "others"))
            notify(f"the self-check of step {step} passed, on {matrices} matrices and {others} other parameters")

    def require_no_failure(self) -> None:
        """Before a step or a save: what a failed step has left must not replace a sound checkpoint."""
        if self.failure:
            raise self.failure
