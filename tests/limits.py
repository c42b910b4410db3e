"""Making this process short of memory or disk for a while."""

import resource
from contextlib import contextmanager

import psutil


@contextmanager
def _limited(kind, amount):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (amount, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


def memory_cap(spare_mb=768):
    return _limited(resource.RLIMIT_AS, psutil.Process().memory_info().vms + spare_mb * 2**20)


def disk_with_room_for(size):
    """No file can grow past `size` bytes. That includes pytest's captured output, unless the test takes `capsys`."""
    return _limited(resource.RLIMIT_FSIZE, size)
