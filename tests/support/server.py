"""Running `syclama serve` as a real process on loopback, and sending it requests."""

import contextlib
import http.client
import json
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import openai

ON_WINDOWS = sys.platform == "win32"
# Windows cannot send a signal to another process. There, the server runs under this program, which has its own console
# and presses Ctrl-C when the file in its first argument appears.
_WITH_CTRL_C = """import ctypes, os, signal, sys, threading, time
from syclama.cli import main
def press():
    while not os.path.exists(sys.argv[1]):
        time.sleep(0.1)
    os.kill(0, signal.CTRL_C_EVENT)
ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)
threading.Thread(target=press, daemon=True).start()
sys.exit(main(sys.argv[2:]))"""


class Server:
    """A running server, with the path of its log and an OpenAI client for it."""

    def __init__(self, process, log, port):
        self.process = process
        self.log = log
        self.port = port
        direct = openai.DefaultHttpxClient(trust_env=False)
        self.client = openai.OpenAI(
            base_url=f"http://127.0.0.1:{port}/v1", api_key="key", max_retries=0, http_client=direct
        )

    def send(self, path, body=None, headers=(("Authorization", "Bearer key"),)):
        """Start a request, and return its connection. It is a GET if there is no body."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        data = body if body is None or isinstance(body, bytes) else json.dumps(body)
        connection.request("GET" if body is None else "POST", path, data, dict(headers))
        return connection

    def call(self, *request):
        """Send a request with the arguments of `send`, and return the status and the bytes of the response."""
        with contextlib.closing(self.send(*request)) as connection:
            response = connection.getresponse()
            return response.status, response.read()

    def post(self, path, body):
        """Return the answer to a request that must succeed, or the list of its events if it streams."""
        status, text = self.call(path, body)
        assert status == 200, text
        if not body.get("stream"):
            return json.loads(text)
        return [json.loads(line[6:]) for line in text.splitlines() if line.startswith(b"data: {")]

    def refusal(self, path, body):
        """Return the message of the 400 that a request must get."""
        status, text = self.call(path, body)
        assert status == 400, text
        return json.loads(text)["error"]["message"]

    def metrics(self):
        """Return the Prometheus metrics, without the "syclama_" in their names."""
        lines = (line.split() for line in self.call("/metrics")[1].decode().splitlines() if line[0] != "#")
        return {name.removeprefix("syclama_"): float(value) for name, value in lines}

    def wait_for(self, **expected):
        """Wait until the metrics have these values, and return all metrics."""
        deadline = time.monotonic() + 60
        while True:
            metrics = self.metrics()
            if expected.items() <= metrics.items():
                return metrics
            assert time.monotonic() < deadline, metrics
            time.sleep(0.01)

    def idle(self):
        """Wait until no request is left, and return the metrics."""
        return self.wait_for(requests_running=0, requests_waiting=0, pages_active=0)


def _wait_for_port(process, log):
    """Return the port that the server names in its log once it listens."""
    deadline = time.monotonic() + 120
    while True:
        text = log.read_text("utf-8")
        if address := re.search(r"listening on http://127.0.0.1:(\d+)\n", text):
            return int(address[1])
        assert process.poll() is None and time.monotonic() < deadline, log.read_text("utf-8")
        time.sleep(0.05)


@contextlib.contextmanager
def serving(*arguments, launcher=(), key=("--api-key", "key")):
    """Run `syclama serve ARGUMENTS` on a free port, and yield a `Server`. It must then exit cleanly when it is stopped.

    `launcher` is a command to run Python under, such as mpiexec.
    """
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        log = folder / "log"
        stop_file = folder / "end"
        program = ["-c", _WITH_CTRL_C, stop_file] if ON_WINDOWS else ["-m", "syclama"]
        command = [*launcher, sys.executable, *program, "serve", "--port", "0", *key, *map(str, arguments)]
        file = stack.enter_context(log.open("wb"))
        flags = subprocess.CREATE_NO_WINDOW if ON_WINDOWS else 0
        process = stack.enter_context(subprocess.Popen(command, stdout=file, stderr=file, creationflags=flags))
        try:
            yield Server(process, log, _wait_for_port(process, log))
            if ON_WINDOWS:
                stop_file.touch()
            else:
                process.send_signal(signal.SIGTERM)
            assert process.wait(60) == 0 and "Traceback" not in log.read_text("utf-8"), log.read_text("utf-8")[-3000:]
        finally:
            process.kill()
