"""Keeping freed memory in the process while passes run.

glibc hands large freed blocks back to the system, so every layer would fault its activations in again, page by
page. That takes a fifth of a forward pass and a third of a backward one. Other allocators are left alone.
"""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
"""`mallopt`'s names for how much free memory is kept, and for the size from which a block is never kept."""
LARGEST_BLOCK = 2**25
"""glibc raises that size by itself, up to this, and then keeps twice as much."""
KEPT = 2**31 - 1


@contextmanager
def freed_memory_kept(is_wanted: bool = True) -> Iterator[None]:
    """Afterwards glibc is left at the limits that it would reach by itself. The user's own settings win."""
    is_tuned = any(name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ)
    if is_tuned or not is_wanted or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_THRESHOLD, LARGEST_BLOCK)
    libc.mallopt(_TRIM_THRESHOLD, KEPT)
    try:
        yield
    finally:
        libc.mallopt(_TRIM_THRESHOLD, 2 * LARGEST_BLOCK)
