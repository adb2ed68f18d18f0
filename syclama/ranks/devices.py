"""Which device a rank takes."""

from collections.abc import Sequence

from sycl_backend import Backend, Device, Error
from syclama.ranks.wire import Seat


def device_for(backend: Backend, seat: Seat, names: Sequence[str], threads: int | None) -> Device:
    """The ranks of a host take `names` in turn. Those that share a CPU divide its threads."""
    if len(names) > 1 and len(names) != seat.local_size:
        raise Error(f"-dev names {len(names)} devices, and this host has {seat.local_size} ranks")
    each = [backend.select(names[index % len(names)] if names else None) for index in range(seat.local_size)]
    own = each[seat.local_rank]
    sharing = sum(found.label == own.label for found in each)
    return backend.open(own.label, threads if threads and threads > 0 else max(own.facts.compute_units // sharing, 1))
