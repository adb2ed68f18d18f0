"""Which device a rank takes."""

from collections.abc import Sequence

from sycl_backend import Backend, Device, Error
from syclama.ranks.wire import RankId


def device_for(backend: Backend, rank_id: RankId, names: Sequence[str | Device], threads: int | None) -> Device:
    """The ranks of a host take `names` in turn. Those that share a CPU divide its threads."""
    if names and isinstance(names[0], Device):
        return names[0]
    if len(names) > 1 and len(names) != rank_id.local_size:
        raise Error(f"-dev names {len(names)} devices, and this host has {rank_id.local_size} ranks")
    each = [backend.select(str(names[index % len(names)]) if names else None) for index in range(rank_id.local_size)]
    own = each[rank_id.local_rank]
    sharing = sum(found.label == own.label for found in each)
    return backend.open(
        own.label, threads if threads and threads > 0 else max(own.facts.hardware.compute_units // sharing, 1)
    )
