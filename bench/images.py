"""Time the way from an image's file to the first token, beside llama.cpp.

    python -m bench.images -m MODEL --mmproj FILE --image FILE --llama-mtmd-cli PROGRAM

Build llama.cpp's `llama-mtmd-cli` for this machine, since a packaged one may be much slower.
"""

import re
import shlex
import statistics
import subprocess
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

import syclama
from syclama.cli.console import Parser, bounded, guarded
from syclama.options import LLMOptions
from syclama.vision import Tile
from syclama.vision.decode import decode

_QUESTION = "What does it say?"
_PEER_SETTINGS = ("-fa on", "-fa off")
_PEER_PROMPT = b"\n> "
_N_CTX = 4096


class _LlamaCpp:
    """A `llama-mtmd-cli` in chat mode, which stays loaded between questions."""

    def __init__(self, command: list[str], log: Path) -> None:
        self._log = log
        # With -n 0 it stops at the first token's logits. With -n 1 it would evaluate that token too.
        command = [*command, "-c", str(_N_CTX), "-n", "0", "-lv", "4"]
        try:
            with log.open("wb") as errors:
                self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors)
        except OSError as error:
            raise syclama.Error(f"{command[0]}: {error.strerror}") from None
        self._n_questions = 0
        self._wait_for_prompt()

    def _wait_for_prompt(self) -> None:
        assert self._process.stdout
        output = b""
        while not output.endswith(_PEER_PROMPT):
            byte = self._process.stdout.read(1)
            if not byte:
                last_words = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
                raise syclama.Error(f"llama.cpp has ended: {last_words}")
            output += byte

    def _send(self, line: str) -> None:
        assert self._process.stdin
        self._process.stdin.write(f"{line}\n".encode())
        self._process.stdin.flush()
        self._wait_for_prompt()

    def ask(self, image: Path) -> None:
        self._send("/clear")
        self._send(f"/image {image}")
        self._send(_QUESTION)
        self._n_questions += 1

    def close(self) -> None:
        if self._process.returncode is None:
            self._process.communicate(b"/quit\n")

    def image_tokens(self) -> int:
        """End the program, and return the number of tokens that one image became, from its log."""
        self.close()
        batches = re.findall(r"decoding image batch.*n_tokens_batch = (\d+)", self._log.read_text(errors="replace"))
        return sum(map(int, batches)) // self._n_questions


def _variants(path: Path, count: int, folder: Path) -> list[Path]:
    """Save copies of an image that differ slightly in every tile, so that no cache can serve a later one."""
    image = decode(path)
    paths = [folder / f"{index}{path.suffix}" for index in range(count)]
    for index, variant in enumerate(paths):
        image.point([value * (255 - 2 * index) // 255 + index for value in range(256)] * 3).save(variant)
    return paths


def main() -> None:
    parser = Parser(prog="python -m bench.images", description=__doc__)
    parser.add_argument("-m", "--model", required=True)
    parser.add_argument("--mmproj", required=True)
    parser.add_argument("--image", type=Path, required=True, help="a PNG or JPEG file")
    parser.add_argument("--llama-mtmd-cli", required=True, metavar="PROGRAM")
    about = f"flags for llama.cpp, as in --peer='-fa on'; repeat it for several (default: {', '.join(_PEER_SETTINGS)})"
    parser.add_argument("--peer", action="append", metavar="FLAGS", help=about)
    parser.add_argument("-r", "--repetitions", type=bounded(int, 1, 50), default=3)
    arguments = parser.parse_args()

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        images = _variants(arguments.image, arguments.repetitions + 1, folder)
        llm = stack.enter_context(syclama.LLM(arguments.model, mmproj=arguments.mmproj, device="cpu", n_ctx=_N_CTX))
        n_threads = str(llm.model.device.hardware.compute_units)
        command = [arguments.llama_mtmd_cli, "-m", arguments.model, "--mmproj", arguments.mmproj, "-t", n_threads]
        peers = {}
        for index, flags in enumerate(arguments.peer or _PEER_SETTINGS):
            peer = _LlamaCpp([*command, *shlex.split(flags)], folder / f"{index}.log")
            peers[f"llama.cpp {flags}"] = stack.enter_context(closing(peer))
        encoder = llm.model.open_projector(LLMOptions(mmproj=arguments.mmproj))
        assert encoder
        tiles = [piece for piece in encoder.lay_out(decode(images[0])) if isinstance(piece, Tile)]
        n_tokens = {"syclama": sum(tile.n_tokens for tile in tiles)}

        def ask(image: Path) -> None:
            content = [{"type": "image", "image": image}, {"type": "text", "text": _QUESTION}]
            usage = llm.chat([{"role": "user", "content": content}], max_tokens=1).usage
            if usage.prompt_tokens - usage.cached_tokens < n_tokens["syclama"]:
                raise syclama.Error("the cache has served a part of the image; use one with more colours")

        # The runtimes take turns, so that a noisy moment affects them alike. The first round warms them up.
        askers = {"syclama": ask} | {name: peer.ask for name, peer in peers.items()}
        seconds: dict[str, list[float]] = {name: [] for name in askers}
        for image in images:
            for name, asker in askers.items():
                began = time.perf_counter()
                asker(image)
                seconds[name].append(time.perf_counter() - began)
        n_tokens |= {name: peer.image_tokens() for name, peer in peers.items()}

    medians = {name: statistics.median(samples[1:]) for name, samples in seconds.items()}
    for name, median in medians.items():
        print(f"{name}: {n_tokens[name]} image tokens in {median:.2f} s, {median / medians['syclama']:.2f} times ours")


if __name__ == "__main__":
    raise SystemExit(guarded(main))
