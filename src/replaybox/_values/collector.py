"""Keep the garbage collector away from large data while it is being built."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """Building makes no garbage, and the collector would walk what has been built again and again as it grows."""
    if not gc.isenabled():  # Perhaps by another thread, which will switch it on again.
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
