"""Whether a sweep that was planned before an upgrade of moetune can go on after it."""

from dataclasses import replace
from functools import cache

from moetune.db.selections import FIXED_ORDER_SUFFIX
from moetune.kernels.harness.digest import DIGEST_PREFIX, source_version
from moetune.kernels.results import Device

SEARCHED_AGAIN = (
    "moetune was upgraded after this sweep was planned, "
    "so its undecided shapes were searched afresh under the new software"
)


@cache
def this_moetune() -> str:
    """A digest of every backend and kernel that this process has."""
    return source_version("**/*.py")


def only_moetune_changed(planned: Device, actual: Device, planned_by: str) -> bool:
    """Whether an upgrade of moetune explains all that differs between two devices.

    If this moetune planned the sweep, a worker with another digest is out of date, not upgraded.
    """
    return planned_by != this_moetune() and _without_moetune(planned) == _without_moetune(actual)


def _without_moetune(device: Device) -> Device:
    words = device.software.removesuffix(FIXED_ORDER_SUFFIX).split()
    return replace(device, software=" ".join(w for w in words if not w.startswith(DIGEST_PREFIX)))
