"""The folder of prefixes as storage: its order of eviction, its limit, damage, failing disks and several processes."""

import errno
import os
import random
import shutil
import stat
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import filelock
import numpy as np
import pytest

import syclama
from syclama.runtime.prefix_folder import PrefixFolder
from syclama.runtime.prefix_folder import folder as folder_module
from tests.support.prefix_folders import contents_of, disk_usage, key_of, processes, watching_size, write_for_ever

ENTRY = 64 << 10
CONTENTS = bytes(range(256)) * 255  # With its header, this takes ENTRY bytes of the disk.
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="Windows has other permissions and links")


def room_for(n_entries):
    return n_entries * ENTRY + ENTRY // 2


def put_chain(folder, name, length):
    """Return whether each entry was stored."""
    keys = [key_of(name, depth) for depth in range(length)]
    return [folder.put(key, parent, [CONTENTS]) for parent, key in zip([None, *keys], keys, strict=False)]


def lengths(folder, names):
    return [folder.count_stored(key_of(name, depth) for depth in range(100)) for name in names]


def entry_files(path):
    return sorted((path / "syclama-prefixes").glob("*.kv"))


def file_of(path, name, depth):
    (file,) = (path / "syclama-prefixes").glob(f"{key_of(name, depth).hex()}-*")
    return file


def snapshot(path):
    return {file: (file.lstat().st_mtime_ns, file.lstat().st_mode, file.lstat().st_size) for file in path.rglob("*")}


def test_entries_are_found_again(tmp_path):
    folder = PrefixFolder(tmp_path / "new" / "cache", room_for(4))
    root, first, second = (key_of(index) for index in range(3))
    strided = np.arange(24, dtype=np.int32).reshape(4, 6)[:, ::2]
    assert folder.put(root, None, [])
    assert folder.put(first, root, [b"abc", strided, np.zeros((0, 4))], label=b"a label")
    assert folder.put(second, root, [b"d"])
    assert not folder.put(key_of("orphan"), key_of("missing"), [b"e"])
    folder.close()
    assert not folder.put(key_of("late"), None, [b"f"])

    folder = PrefixFolder(tmp_path / "new" / "cache", room_for(4))
    assert folder.children(None) == [root] and folder.children(root) == sorted([first, second])
    assert folder.get(root).size == 0 and folder.label(root) == b""
    assert folder.get(first).tobytes() == b"abc" + strided.tobytes() and folder.label(first) == b"a label"
    assert folder.get(key_of("orphan")) is None and folder.label(key_of("orphan")) is None


def test_the_least_recently_used_chain_goes_first_and_from_its_end(tmp_path):
    folder = PrefixFolder(tmp_path, room_for(9))
    for name in "abc":
        put_chain(folder, name, 3)
    # Another process's use counts, and a use of the end keeps the whole chain.
    assert PrefixFolder(tmp_path, room_for(9)).touch(key_of("a", 2))
    put_chain(folder, "d", 2)
    assert lengths(folder, "abcd") == [3, 1, 3, 2]
    folder.get(key_of("c", 0))
    put_chain(folder, "e", 4)
    assert lengths(folder, "abcde") == [2, 0, 1, 2, 4]
    assert len(entry_files(tmp_path)) == 9 and disk_usage(tmp_path) <= room_for(9)


def test_a_date_in_the_future_keeps_nothing(tmp_path):
    folder = PrefixFolder(tmp_path, room_for(2))
    put_chain(folder, "a", 1)
    put_chain(folder, "b", 1)
    os.utime(file_of(tmp_path, "a", 0), (time.time() + 1e6,) * 2)
    put_chain(folder, "c", 1)
    assert lengths(folder, "abc") == [0, 1, 1]


def test_what_cannot_fit_evicts_nothing(tmp_path, caplog):
    folder = PrefixFolder(tmp_path, room_for(3))
    assert put_chain(folder, "a", 5) == [True, True, True, False, False]
    assert not folder.put(key_of("large"), None, [CONTENTS] * 4)
    assert lengths(folder, "a") == [3]
    assert len(caplog.messages) == 1 and "--prompt-cache-size" in caplog.text


def test_the_smallest_limit_holds_while_its_process_runs(tmp_path):
    large = PrefixFolder(tmp_path, room_for(8))
    put_chain(large, "a", 8)
    small = PrefixFolder(tmp_path, room_for(3))
    assert lengths(large, "a") == [3]
    put_chain(large, "b", 8)
    assert lengths(small, "ab") == [0, 3]
    small.close()
    assert all(put_chain(large, "b", 8))


def flip(offset):
    def damage(file):
        data = bytearray(file.read_bytes())
        data[offset] ^= 1
        file.write_bytes(data)

    return damage


DAMAGE = {
    **{f"byte {offset}": flip(offset) for offset in (0, 8, 12, 15, 16, 32, 48, 56, 60, 64, -1)},
    "empty": lambda file: file.write_bytes(b""),
    "cut short": lambda file: os.truncate(file, 5000),
    "longer": lambda file: file.write_bytes(file.read_bytes() + b"x"),
    "zeros": lambda file: file.write_bytes(bytes(file.stat().st_size)),
    "another entry": lambda file: shutil.copyfile(file_of(file.parent.parent, "b", 0), file),
}


@pytest.mark.parametrize("reopen", [False, True])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_dropped_with_all_that_follows_it(tmp_path, caplog, damage, reopen):
    folder = PrefixFolder(tmp_path, room_for(8))
    put_chain(folder, "a", 3)
    put_chain(folder, "b", 1)
    DAMAGE[damage](file_of(tmp_path, "a", 1))
    if reopen:
        folder = PrefixFolder(tmp_path, room_for(8))
    assert folder.get(key_of("a", 1)) is None
    assert lengths(folder, "ab") == [1, 1] and len(entry_files(tmp_path)) == 2
    assert len(caplog.messages) == 1 and "damaged" in caplog.text
    assert all(put_chain(folder, "a", 3)) and folder.get(key_of("a", 1)).tobytes() == CONTENTS


def test_a_damaged_label_is_not_returned(tmp_path):
    folder = PrefixFolder(tmp_path, room_for(1))
    folder.put(key_of("a", 0), None, [CONTENTS], label=b"a label")
    flip(66)(file_of(tmp_path, "a", 0))
    assert folder.label(key_of("a", 0)) is None and not entry_files(tmp_path)


def test_an_entry_that_was_deleted_by_hand_leaves_no_orphans(tmp_path):
    folder = PrefixFolder(tmp_path, room_for(8))
    put_chain(folder, "a", 3)
    file_of(tmp_path, "a", 1).unlink()
    assert folder.get(key_of("a", 1)) is None
    put_chain(folder, "b", 1)
    assert lengths(folder, "ab") == [1, 1] and len(entry_files(tmp_path)) == 2


def test_a_read_only_cache_changes_nothing(tmp_path):
    assert PrefixFolder(tmp_path / "missing", room_for(1), read_only=True).get(key_of("a", 0)) is None
    assert not list(tmp_path.iterdir())
    writer = PrefixFolder(tmp_path, room_for(8))
    put_chain(writer, "a", 3)
    flip(-1)(file_of(tmp_path, "a", 1))
    before = snapshot(tmp_path)
    folder = PrefixFolder(tmp_path, room_for(1), read_only=True)
    assert folder.get(key_of("a", 0)).tobytes() == CONTENTS and folder.get(key_of("a", 1)) is None
    assert put_chain(folder, "b", 1) == [False] and lengths(folder, "ab") == [1, 0]
    assert snapshot(tmp_path) == before
    put_chain(writer, "b", 2)
    assert lengths(folder, "b") == [2]


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EROFS, errno.EACCES, errno.EIO], ids=errno.errorcode.get)
@pytest.mark.parametrize("step", ["write_entry", "os.replace", "Journal.write"])
def test_a_failing_disk_gives_one_notice(tmp_path, monkeypatch, caplog, step, number):
    folder = PrefixFolder(tmp_path, room_for(8))
    put_chain(folder, "a", 2)
    before = snapshot(tmp_path).keys()

    def fail(path, *_):
        if step == "write_entry":
            path.write_bytes(CONTENTS[:1000])
        raise OSError(number, os.strerror(number))

    with monkeypatch.context() as patch:
        patch.setattr(f"{folder_module.__name__}.{step}", fail)
        assert put_chain(folder, "a", 4) == [True, True, False, False] and put_chain(folder, "b", 1) == [False]
        assert folder.get(key_of("a", 1)).tobytes() == CONTENTS
    assert snapshot(tmp_path).keys() == before
    assert len(caplog.messages) == 1 and os.strerror(number) in caplog.text
    assert all(put_chain(folder, "a", 4))


@posix_only
@pytest.mark.parametrize("comes_back", [True, False])
def test_a_folder_that_vanishes(tmp_path, caplog, comes_back):
    path = tmp_path / "drive" / "cache"
    folder = PrefixFolder(path, room_for(2))
    put_chain(folder, "a", 2)
    shutil.rmtree(path if comes_back else path.parent)
    assert folder.get(key_of("a", 0)) is None
    assert put_chain(folder, "a", 2) == [comes_back] * 2
    assert path.parent.exists() == comes_back  # A drive that was unplugged is not replaced by a folder.
    assert len(caplog.messages) == 1 and "removed" in caplog.text
    if comes_back:
        assert put_chain(PrefixFolder(path, room_for(8)), "b", 3) == [True, True, False]


def test_a_suspended_writer_holds_up_no_reader(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(folder_module, "_LOCK_SECONDS", 0.02)
    folder = PrefixFolder(tmp_path, room_for(8))
    put_chain(folder, "a", 2)
    flip(-1)(file_of(tmp_path, "a", 1))
    with filelock.FileLock(tmp_path / "syclama-prefixes" / "lock"):
        assert put_chain(folder, "b", 2) == [False, False]
        assert len(caplog.messages) == 1 and "locked" in caplog.text
        assert folder.get(key_of("a", 0)).tobytes() == CONTENTS and folder.get(key_of("a", 1)) is None
        assert lengths(folder, "a") == [1]
    folder.close()
    assert len(entry_files(tmp_path)) == 1


def test_an_entry_that_cannot_be_deleted_is_passed_over(tmp_path, monkeypatch):
    """Windows refuses to delete a file that is being read."""
    folder = PrefixFolder(tmp_path, room_for(2))
    put_chain(folder, "a", 1)
    put_chain(folder, "b", 1)
    busy = file_of(tmp_path, "a", 0)
    unlink = type(busy).unlink

    def refuse(path, **options):
        if path == busy:
            raise PermissionError(errno.EACCES, "in use")
        unlink(path, **options)

    monkeypatch.setattr(type(busy), "unlink", refuse)
    assert put_chain(folder, "c", 2) == [True, False] and lengths(folder, "abc") == [1, 0, 1]
    monkeypatch.undo()
    assert put_chain(folder, "c", 2) == [True, True]


@posix_only
@pytest.mark.parametrize("umask", [0, 0o277], ids=oct)
def test_only_the_owner_can_read(tmp_path, umask):
    previous = os.umask(umask)
    try:
        folder = PrefixFolder(tmp_path / "cache", room_for(2))
        assert all(put_chain(folder, "a", 2))
    finally:
        os.umask(previous)
    for path in tmp_path.rglob("*"):
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600), path


@posix_only
def test_what_is_not_ours_is_neither_counted_nor_changed(tmp_path):
    directory = tmp_path / "syclama-prefixes"
    folder = PrefixFolder(tmp_path, room_for(2))
    put_chain(folder, "linked", 1)
    folder.close()
    link = file_of(tmp_path, "linked", 0)
    outside = link.rename(tmp_path / link.name)
    link.symlink_to(outside)
    others = [tmp_path / "large", directory / "notes.kv", directory / "notes.kv-partial"]
    for file in others:
        file.write_bytes(CONTENTS * 4)
    tmp_path.chmod(0o755)
    directory.chmod(0o755)
    before = snapshot(tmp_path)

    folder = PrefixFolder(tmp_path, room_for(2))
    assert folder.get(key_of("linked", 0)) is None and put_chain(folder, "linked", 1) == [False]
    assert all(put_chain(folder, "a", 2)) and all(put_chain(folder, "b", 2))
    after = snapshot(tmp_path)
    assert all(after[file] == before[file] for file in [*others, link, outside])
    assert stat.S_IMODE(tmp_path.stat().st_mode) == 0o755 and stat.S_IMODE(directory.stat().st_mode) == 0o700


@posix_only
def test_a_place_that_is_not_ours_is_refused(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(syclama.Error, match="not a folder"):
        PrefixFolder(tmp_path / "file", room_for(1))
    with pytest.raises(syclama.Error, match="cannot keep a prompt cache there"):
        PrefixFolder(tmp_path / "file" / "cache", room_for(1))
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "syclama-prefixes").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(syclama.Error, match="is a link"):
        PrefixFolder(tmp_path, room_for(1))
    assert not list((tmp_path / "elsewhere").iterdir())

    # The folder that the user names may itself be a link.
    assert all(put_chain(PrefixFolder(tmp_path / "syclama-prefixes", room_for(1)), "a", 1))
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(syclama.Error, match="another user"):
        PrefixFolder(tmp_path / "elsewhere", room_for(1))


def test_work_does_not_grow_with_the_number_of_entries(tmp_path, monkeypatch):
    """Two writers take turns at a full folder, and neither lists it."""
    folders = [PrefixFolder(tmp_path, 1 << 20) for _ in range(2)]
    keys = [key_of(index) for index in range(500)]
    for index, key in enumerate(keys[:400]):
        folders[index % 2].put(key, None, [b"small"])
    assert 200 < len(entry_files(tmp_path)) < 256
    lstat = os.lstat
    looked_at = []
    with monkeypatch.context() as patch:
        patch.setattr(os, "listdir", pytest.fail)
        patch.setattr(os, "lstat", lambda path: looked_at.append(path) or lstat(path))
        for key in keys[400:]:
            folders.reverse()
            assert key not in folders[0] and folders[0].put(key, None, [b"small"]) and folders[1].get(key).size
    assert sum(str(path).endswith(".kv") for path in looked_at) < 10 * 100
    assert folders[0].children(None) == folders[1].children(None) == sorted(keys[-len(entry_files(tmp_path)) :])


@pytest.mark.parametrize("n_changes", [98, 99, 100, 101])
@pytest.mark.parametrize("is_damaged", [False, True])
def test_a_process_catches_up_however_far_the_journal_reaches(tmp_path, n_changes, is_damaged):
    idle, busy = (PrefixFolder(tmp_path, 1 << 20) for _ in range(2))
    assert not idle.children(None)
    keys = sorted(key_of(index) for index in range(n_changes))
    for key in keys:
        busy.put(key, None, [])
    if is_damaged:
        flip(40)(tmp_path / "syclama-prefixes" / "journal")
    assert idle.children(None) == keys


def test_threads_share_a_folder(tmp_path, caplog):
    folders = [PrefixFolder(tmp_path, room_for(4)) for _ in range(2)]

    def work(seed):
        generator = random.Random(seed)
        n_found = 0
        for _ in range(100):
            key = key_of(generator.randrange(16))
            folders[seed % 2].put(key, None, [contents_of(key)])
            found = folders[generator.randrange(2)].get(key)
            assert found is None or found.tobytes() == contents_of(key)
            n_found += found is not None
        return n_found

    with watching_size(tmp_path) as sizes, ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(work, range(4))) > 100
    assert max(sizes) <= room_for(4) and not caplog.messages


def test_writers_that_are_killed_never_exceed_the_limit(tmp_path, caplog):
    """Two processes write with larger limits than that of this one, which only reads."""
    limit = room_for(6)
    folder = PrefixFolder(tmp_path, limit)
    context = processes()
    generator = random.Random(0)

    def start(seed):
        receiver, sender = context.Pipe(duplex=False)
        process = context.Process(target=write_for_ever, args=(tmp_path, limit * (1 + seed % 3), seed, sender))
        process.daemon = True
        process.start()
        sender.close()
        assert receiver.recv()
        return process

    def kill(process):
        assert process.is_alive()
        process.kill()
        process.join()

    with watching_size(tmp_path) as sizes:
        writers = [start(0), start(1)]
        for seed in range(2, 4 if sys.platform == "win32" else 12):
            time.sleep(generator.uniform(0, 0.02))
            kill(writers.pop(0))
            writers.append(start(seed))
        for writer in writers:
            kill(writer)
    assert limit / 2 < max(sizes) <= limit

    # This is what a writer leaves if it is killed in the middle of an entry.
    (tmp_path / "syclama-prefixes" / "0123456789abcdef.kv-partial").write_bytes(CONTENTS)
    folder.close()
    folder = PrefixFolder(tmp_path, limit)
    keys = folder.children(None)
    for key in keys:
        assert folder.get(key).tobytes() == contents_of(key)
        keys += folder.children(key)
    folder.close()
    others = {file.name for file in (tmp_path / "syclama-prefixes").iterdir() if file.suffix != ".kv"}
    assert len(keys) == len(entry_files(tmp_path)) > 0
    assert others <= {"lock", "journal"} and not caplog.messages
