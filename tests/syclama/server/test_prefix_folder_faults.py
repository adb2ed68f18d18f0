"""Real servers on a prompt cache folder are killed, share it, and lose their disk. `transformers` is the judge."""

import contextlib
import http.client
import itertools
import os
import random
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.models import transformers_logits
from tests.support.prefix_folders import disk_usage, processes, serve, watching_size
from tests.support.server import Server

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="each start would take seconds without fork")

MIB = 1 << 20
N_DOCUMENTS = 8


class Scene:
    """A model, its folder, questions on a few documents, and the servers that have been started."""

    def __init__(self, model, reference, tmp_path, kernel_folder):
        self.folder = tmp_path / "cache"
        self.folder.mkdir()
        self.n_answers = 0
        self.processes = []
        self._model = model
        self._reference = reference
        self._logs = (tmp_path / f"{number}.log" for number in itertools.count())
        self._kernel_folder = kernel_folder
        generator = np.random.default_rng(0)
        shared = generator.integers(10, 200, 130).tolist()
        self._documents = [shared + generator.integers(10, 200, 200 + 17 * n).tolist() for n in range(N_DOCUMENTS)]

    def launch(self, size_mib):
        log = next(self._logs)
        log.touch()
        # Without room on the device or the host, other documents' prefixes can come only from the folder.
        flags = ["-m", self._model, "-c", 512, "-np", 1, "--cache-ram", 0, "-ctk", "f32", "-ctv", "f32"]
        flags += ["--prompt-cache", self.folder, "--prompt-cache-size", size_mib]
        process = processes().Process(target=serve, args=(flags, log, self._kernel_folder), daemon=True)
        process.start()
        self.processes.append(process)
        return process, log

    def start(self, size_mib):
        process, log = self.launch(size_mib)
        while not (address := re.search(r"listening on http://127.0.0.1:(\d+)\n", log.read_text())):
            assert process.is_alive(), log.read_text()
            time.sleep(0.01)
        return Server(process, log, int(address[1]))

    def ask(self, server, document, seed=0):
        """Check the answer to a new question, and return how many tokens were not evaluated."""
        prompt = self._documents[document] + random.Random(seed).choices(range(10, 200), k=12)
        body = {"prompt": prompt, "n_predict": 3, "temperature": 0, "n_probs": 1}
        answer = server.post("/completion", body)
        steps = answer["completion_probabilities"]
        tokens = [step["id"] for step in steps]
        logits = transformers_logits(self._reference, prompt + tokens)[len(prompt) - 1 : -1].astype(np.float64)
        logprobs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
        for step, row in zip(steps, logprobs, strict=True):
            assert row[step["id"]] > row.max() - 1e-4, "the token is wrong"
            assert step["logprob"] == pytest.approx(row[step["id"]], abs=1e-3)
        self.n_answers += 1
        return len(prompt) - answer["timings"]["prompt_n"]

    def ask_until_killed(self, server, seed):
        """Return how many tokens were reused of each prompt."""
        generator = random.Random(seed)
        reused = []
        with contextlib.suppress(ConnectionError, http.client.HTTPException):
            while True:
                reused.append(self.ask(server, generator.randrange(N_DOCUMENTS), generator.random()))
        return reused


def kill(process, log):
    assert process.is_alive(), log.read_text()
    process.kill()
    process.join()
    assert "Traceback" not in log.read_text() and "damaged" not in log.read_text(), log.read_text()


def stop(server):
    """Let the server finish its writes, and return its notices about the folder."""
    server.process.terminate()
    server.process.join()
    text = server.log.read_text()
    assert server.process.exitcode == 0 and "Traceback" not in text, text
    return re.findall(r"note: the prompt cache .*", text)


@pytest.fixture
def scene(request, family, tmp_path, kernel_folder):
    scene = Scene(*family(getattr(request, "param", "qwen2")), tmp_path, kernel_folder)
    yield scene
    for process in scene.processes:
        process.kill()
        process.join()


@pytest.mark.exhaustive(unless={"scene": ["qwen2"], "n_kills": [2], "is_shared": [True]})
@pytest.mark.parametrize("scene", ["qwen2", "gemma2", "qwen35"], indirect=True)
@pytest.mark.parametrize("is_shared", [False, True], ids=["alone", "shared"])
@pytest.mark.parametrize("n_kills", [2, 50])
def test_kills_give_no_wrong_token_and_never_exceed_the_size(scene, is_shared, n_kills):
    """If the folder is shared, the other server runs throughout, and has the smaller limit."""
    generator = random.Random(0)
    size_mib = 2
    other = scene.start(size_mib)
    for document in range(N_DOCUMENTS):
        scene.ask(other, document)
    if not is_shared:
        stop(other)
    reused = []
    with ThreadPoolExecutor(2) as pool, watching_size(scene.folder, pause=0.003) as sizes:
        try:
            for number in range(n_kills):
                limit = 2 * size_mib if is_shared else size_mib
                if number % 10 == 9:
                    process, log = scene.launch(limit)
                    time.sleep(generator.uniform(0, 0.3))
                    kill(process, log)
                    continue
                server = scene.start(limit)
                reused.append(scene.ask(server, generator.randrange(N_DOCUMENTS), number))
                client = pool.submit(scene.ask_until_killed, server, number)
                questions = [generator.randrange(N_DOCUMENTS) for _ in range(2 if is_shared else 0)]
                others = [pool.submit(scene.ask, other, document, number) for document in questions]
                time.sleep(generator.uniform(0, 0.15))
                kill(server.process, server.log)
                reused += client.result() + [each.result() for each in others]
        finally:
            scene.processes[-1].kill()  # This ends the client, for which the pool waits.
    if is_shared:
        assert not stop(other)
    print(f"{scene.n_answers} answers, {sum(n > 250 for n in reused)} from the folder; largest size {max(sizes)}")
    assert size_mib * MIB / 2 < max(sizes) <= size_mib * MIB
    assert max(reused) > 250


def test_a_folder_that_vanishes_fails_no_request(scene):
    server = scene.start(8)
    scene.ask(server, 0)
    scene.folder.rename(scene.folder.with_name("gone"))
    scene.folder.touch()  # So the folder cannot be made again.
    for document in (1, 0, 2):
        scene.ask(server, document)
    assert len(stop(server)) == 1


@pytest.mark.exhaustive
@pytest.mark.parametrize("fault", ["full at first", "full later", "read-only"])
def test_a_real_disk_that_fails(scene, fault):
    def mount(options):
        return subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", scene.folder], check=False).returncode

    if os.geteuid() or not shutil.which("mount") or mount("size=1m"):
        pytest.skip("this user cannot mount a tmpfs")
    try:
        if fault == "full at first":
            (scene.folder / "filler").write_bytes(bytes(MIB))
        if fault == "read-only":
            first = scene.start(8)
            scene.ask(first, 0)
            assert not stop(first) and not mount("remount,ro")
        server = scene.start(8)
        reused = [scene.ask(server, number % N_DOCUMENTS, number) for number in range(2 * N_DOCUMENTS)]
        (notice,) = stop(server)
        assert ("read-only" if fault == "read-only" else "no space") in notice.lower()
        assert (reused[N_DOCUMENTS] > 250) == (fault != "full at first")
        assert not list(scene.folder.rglob("*partial")) and disk_usage(scene.folder) <= 8 * MIB
    finally:
        subprocess.run(["umount", "--lazy", scene.folder], check=True)
