"""Processes that write to a prefix folder and can be killed, and a watch on the folder's size."""

import contextlib
import hashlib
import itertools
import multiprocessing
import os
import random
import sys
import threading

from sycl_backend import Backend
from sycl_backend.backend import use_backend
from syclama.cli import main
from syclama.runtime.prefix_folder import KEY_BYTES, PrefixFolder
from tests.support.building import QuickCompiler


def processes():
    """Return a `multiprocessing` context whose processes start with their imports done, where the system allows."""
    if sys.platform == "win32":
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "syclama.cli.serve", "syclama.server"])
    return context


def key_of(*names):
    return hashlib.sha256(repr(names).encode()).digest()[:KEY_BYTES]


def contents_of(key):
    generator = random.Random(key)
    return generator.randbytes(generator.randrange(60_000))


def write_for_ever(path, max_bytes, seed, started):
    """Write and read chains that other processes write too. A wrong entry ends the process with status 1."""
    folder = PrefixFolder(path, max_bytes)
    generator = random.Random(seed)
    for count in itertools.count():
        chain = generator.randrange(30)
        parent = None
        for depth in range(generator.randrange(1, 6)):
            key = key_of(chain, depth)
            found = folder.get(key)
            assert found is None or found.tobytes() == contents_of(key)
            folder.put(key, parent, [contents_of(key)])
            parent = key
        if count == 0:
            started.send(True)


def serve(arguments, log, kernel_folder):
    """Be `syclama serve`, with the tests' compiled kernels."""
    with open(log, "ab") as file:
        os.dup2(file.fileno(), 2)
    use_backend(Backend(QuickCompiler(kernel_folder)))
    sys.exit(main(["serve", "--port", "0", "--api-key", "key", *map(str, arguments)]))


def disk_usage(folder):
    """Count the bytes of all that is in a folder, as `du` does.

    A file counts only if it was there both before and after the listing ended. So a file that was evicted is never
    added to the one that took its place.
    """
    paths = [os.path.join(parent, name) for parent, folders, files in os.walk(folder) for name in folders + files]
    sizes = {}
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            status = os.lstat(path)
            sizes[status.st_ino] = max(status.st_size, 512 * getattr(status, "st_blocks", 0))
    return sum(sizes.values())


@contextlib.contextmanager
def watching_size(folder, pause=0.001):
    """Yield a list, to which a thread adds the folder's size again and again."""
    sizes = []
    done = threading.Event()

    def watch():
        while not done.wait(pause):
            sizes.append(disk_usage(folder))

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield sizes
    finally:
        done.set()
        thread.join()
