"""Connects rank 0 to the other ranks' processes. Either rank 0 starts them on this host, or `mpiexec` already has."""

import os
import secrets
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing import AuthenticationError, Pipe
from multiprocessing.connection import Client, Connection, Listener
from typing import Any

from sycl_backend import Error, libraries
from syclama.ranks.wire import RankId, receive, send

# A host that has not answered for this long counts as dead.
_TIMEOUT_SECONDS = 5
_LOOPBACK = "127.0.0.1"


def start_followers(size: int) -> Iterator[tuple[Connection, subprocess.Popen[bytes]]]:
    """Start ranks 1 to size - 1 as child processes, and yield the pipe to each and its process."""
    for rank in range(1, size):
        parent_end, child_end = Pipe()
        descriptor = child_end.fileno()
        command = [sys.executable, "-P", "-m", "syclama.ranks.follower", str(descriptor), str(rank), str(size)]
        with child_end:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[descriptor],
                # In a session of its own, the child gets no Ctrl-C. It ends when rank 0 does.
                start_new_session=True,
            )
        yield parent_end, process  # type: ignore[misc]


def mpi_size() -> int:
    """Return the number of ranks that `mpiexec` has started, or 1 without it."""
    return int(os.environ.get("PMI_SIZE") or os.environ.get("OMPI_COMM_WORLD_SIZE") or 1)


def meet_through_mpi() -> tuple[RankId, list[Connection]]:
    """Return this process's rank and its TCP connections: rank 0 has one to each other rank, and they have one to it.

    MPI only carries rank 0's address and a secret that authenticates the connections.
    """
    mpi = _import_mpi()
    world = mpi.COMM_WORLD
    rank = world.rank
    hostname = socket.gethostname()
    hostnames = world.allgather(hostname)
    rank_id = RankId(rank, len(hostnames), hostnames[:rank].count(hostname), hostnames.count(hostname))

    if rank > 0:
        address, secret = world.bcast(None)
        mpi.Finalize()
        connection = _with_keepalive(Client(address, authkey=secret))  # type: ignore[arg-type]
        send(connection, rank)
        return rank_id, [connection]

    # Listen on all interfaces only if some rank is on another host.
    is_one_host = rank_id.local_size == rank_id.size
    secret = secrets.token_bytes(32)
    with Listener((_LOOPBACK if is_one_host else "", 0), backlog=rank_id.size, authkey=secret) as listener:
        address = (_LOOPBACK if is_one_host else hostname, listener.address[1])
        world.bcast((address, secret))
        mpi.Finalize()
        return rank_id, _accept_followers(listener, rank_id.size - 1)


def _import_mpi() -> Any:
    if "PMI_SIZE" in os.environ:
        # Intel's `mpiexec` sets this variable, so mpi4py must load Intel's library.
        os.environ.setdefault("MPI4PY_LIBMPI", str(libraries.location("mpi")))
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise Error(f'running under mpiexec needs mpi4py and its MPI: pip install ".[multi]" ({error})') from None
    return MPI


def _accept_followers(listener: Listener, n_followers: int) -> list[Connection]:
    """Wait until every follower has connected and sent its rank. Return the connections in the order of the ranks."""
    by_rank: dict[int, Connection] = {}
    while len(by_rank) < n_followers:
        # A connection that lacks the secret, or that breaks off, is ignored.
        with suppress(AuthenticationError, EOFError, ConnectionError):
            connection = _with_keepalive(listener.accept())  # type: ignore[arg-type]
            greeting = receive(connection)
            if greeting:
                by_rank[greeting[0]] = connection
    return [by_rank[rank] for rank in sorted(by_rank)]


def _with_keepalive(connection: Connection) -> Connection:
    """Make a TCP connection send small messages at once, and notice within seconds that its peer has vanished."""
    with socket.socket(fileno=os.dup(connection.fileno())) as tcp:
        tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        tcp.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        # Probe after one idle second, and then every second.
        tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 1)
        tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
        tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * _TIMEOUT_SECONDS)  # type: ignore[attr-defined]
    return connection
