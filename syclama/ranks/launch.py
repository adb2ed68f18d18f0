"""Getting the ranks' processes, and rank 0's connection to each: by starting them, or from `mpiexec`."""

import os
import secrets
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing import AuthenticationError, Pipe
from multiprocessing.connection import Client, Connection, Listener

from sycl_backend import Error, libraries
from syclama.ranks.wire import RankId, receive, send

_SILENCE_SECONDS = 5  # after which a host that has vanished counts as dead


def mpi_size() -> int:
    """How many ranks `mpiexec` has started, or 1."""
    return int(os.environ.get("PMI_SIZE") or os.environ.get("OMPI_COMM_WORLD_SIZE") or 1)


def start_followers(size: int) -> Iterator[tuple[Connection, subprocess.Popen[bytes]]]:
    for rank in range(1, size):
        ours, theirs = Pipe()
        command = [sys.executable, "-P", "-m", "syclama.ranks.follower", *map(str, (theirs.fileno(), rank, size))]
        # In a session of its own, it gets no Ctrl-C, and ends when rank 0 does.
        with theirs:
            streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL}
            process = subprocess.Popen(command, pass_fds=[theirs.fileno()], start_new_session=True, **streams)  # type: ignore[call-overload]
        yield ours, process  # type: ignore[misc]


def _tuned(connection: Connection) -> Connection:
    with socket.socket(fileno=os.dup(connection.fileno())) as tcp:
        tcp.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option in (socket.TCP_NODELAY, socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
            tcp.setsockopt(socket.IPPROTO_TCP, option, 1)
        tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * _SILENCE_SECONDS)  # type: ignore[attr-defined]
    return connection


def meet_through_mpi() -> tuple[RankId, list[Connection]]:
    """Rank 0 gets a connection to each other rank, and they one to it. MPI only carries the address and a secret."""
    if "PMI_SIZE" in os.environ:
        os.environ.setdefault("MPI4PY_LIBMPI", str(libraries.location("mpi")))
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise Error(f'running under mpiexec needs mpi4py and its MPI: pip install ".[multi]" ({error})') from None
    world, host = MPI.COMM_WORLD, socket.gethostname()
    rank, hosts = world.rank, world.allgather(host)
    rank_id = RankId(rank, len(hosts), hosts[:rank].count(host), hosts.count(host))
    name, secret = "127.0.0.1" if rank_id.local_size == rank_id.size else host, secrets.token_bytes(32)
    listener = None if rank else Listener((name if name != host else "", 0), backlog=rank_id.size, authkey=secret)
    address, secret = world.bcast(listener and ((name, listener.address[1]), secret))
    MPI.Finalize()
    if listener is None:
        send(connection := _tuned(Client(address, authkey=secret)), rank)  # type: ignore[arg-type]
        return rank_id, [connection]
    arrived: dict[int, Connection] = {}
    with listener:
        while len(arrived) < rank_id.size - 1:
            with suppress(AuthenticationError, EOFError, ConnectionError):
                if greeting := receive(connection := _tuned(listener.accept())):  # type: ignore[arg-type]
                    arrived[greeting[0]] = connection
    return rank_id, [arrived[rank] for rank in sorted(arrived)]
