"""Why a trial was stopped before its agent finished."""

from typing import Literal

import msgspec

Cause = Literal["miss", "stale", "drift", "outage", "timeout", "max-calls"]


class Stop(msgspec.Struct, frozen=True, omit_defaults=True):
    """One reason for stopping, with what the user can do about it."""

    cause: Cause
    message: str
    """One line, then perhaps details after a blank one."""
    advice: str = ""
    """The edit to the suite that would have avoided it. Trials that share one have the same text."""
    recordable: bool = False
    """Whether going live would get past it."""
    private_copy: str = ""
    """The edit that would give the tool which missed a private copy to work on."""
