"""Chooses and opens the device of one rank, when a model runs as several processes."""

from collections.abc import Sequence

from sycl_backend import Backend, Device, Error
from syclama.ranks.wire import RankId


def device_for(backend: Backend, rank_id: RankId, names: Sequence[str | Device], threads: int | None) -> Device:
    """Open this rank's device.

    `names` come from `-dev`: one for each rank of this host, one for all of them, or none for the default device.
    Unless `threads` is positive, ranks that share a CPU divide its threads among them.
    """
    if names and isinstance(names[0], Device):
        return names[0]
    n_local_ranks = rank_id.local_size
    if len(names) > 1 and len(names) != n_local_ranks:
        raise Error(
            f"-dev names {len(names)} devices, and this host has {n_local_ranks} ranks; name one device for each rank"
        )

    by_local_rank = []
    for local_rank in range(n_local_ranks):
        name = str(names[local_rank % len(names)]) if names else None
        by_local_rank.append(backend.select(name))
    chosen = by_local_rank[rank_id.local_rank]
    if not threads or threads < 0:
        n_sharing = [device.label for device in by_local_rank].count(chosen.label)
        threads = max(chosen.facts.hardware.compute_units // n_sharing, 1)
    return backend.open(chosen.label, threads)
