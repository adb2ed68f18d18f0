"""Runs models on several real processes, which share the CPU device and communicate through oneCCL."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import gguf_io
import syclama
from syclama.ranks.follower import Follower
from syclama.ranks.wire import RankId
from tests.support.across_ranks import N_EXACT, logits_in_pieces
from tests.support.llama_cpp import llama_cpp_quantize
from tests.support.models import random_tokens, worst_nmse
from tests.support.server import serving

SYCLAMA = [sys.executable, "-m", "syclama"]
TOKENS = random_tokens(298)
# In order, these have biases, windows and shared caches, experts and sinks, and delta-nets.
MODELS = ["llama3", "gemma4", "gpt-oss", "qwen35moe"]
MODES = ["tensor", "context"]


def run_on_ranks(size, cases, folder, **environment):
    """Return the logits on `size` ranks for each case, which is (file, split mode, cache type, attention path)."""
    listed = [[str(path), *rest, str(folder / f"{index}.npy")] for index, (path, *rest) in enumerate(cases)]
    command = [sys.executable, "-m", "tests.support.across_ranks", json.dumps([size, TOKENS, listed])]
    root = Path(__file__).parents[3]
    result = subprocess.run(
        command, cwd=root, env=os.environ | environment, capture_output=True, text=True, timeout=500
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
    return [np.load(case[-1]) for case in listed]


def run_alone(path, cache):
    return logits_in_pieces(syclama.load(path).context(len(TOKENS), cache, cache, 128, kv_exact=N_EXACT), TOKENS)


def assert_ranks_agree(size, cases, folder, bound, **environment):
    errors = {}
    for (path, split, cache, attn), logits in zip(cases, run_on_ranks(size, cases, folder, **environment), strict=True):
        errors[path.stem, split, attn] = float(worst_nmse(logits, run_alone(path, cache)))
    print("NMSE:", errors)
    assert max(errors.values()) <= bound, errors


def test_two_ranks_give_one_ranks_logits(family, tmp_path):
    cases = [(family(name)[0], split, "f32", "auto") for name in MODELS for split in MODES]
    cases += [(family(name)[0], "tensor", "f32", "auto") for name in ("deepseek2", "qwen3next", "nemotron_h_moe")]
    cases += [(family("deepseek2")[0], "context", "f32", "auto")]
    assert_ranks_agree(2, [*cases, (family("gpt-oss")[0], "context", "f32", "chunked")], tmp_path, 1e-5)


def test_three_ranks_share_a_quantized_cache(family, tmp_path):
    assert_ranks_agree(3, [(family("gemma2")[0], "context", "q8_0", "auto")], tmp_path, 1e-3)


def test_ranks_share_a_centred_cache(family, tmp_path):
    """A centred type, such as kv4, stores each row as its difference from the mean of a group of positions.

    Ranks that split the context form other groups than one device does, so they round differently, but no worse.
    """
    path = family("llama3")[0]
    by_tensor, by_context = run_on_ranks(2, [(path, split, "kv4", "auto") for split in MODES], tmp_path)
    alone = run_alone(path, "kv4")
    exact = run_alone(path, "f32")
    cost = np.square(alone - exact).mean()
    assert np.square(by_tensor - alone).mean() < cost / 20
    assert np.square(by_context - exact).mean() < 1.3 * cost


def test_the_collectives_work_with_the_gpu_kernels(family, tmp_path):
    cases = [(family("mistral-window")[0], split, "f32", "auto") for split in MODES]
    assert_ranks_agree(2, cases, tmp_path, 1e-5, SYCLAMA_KERNELS="gpu-plain")


@pytest.mark.parametrize("name", MODELS)
def test_each_rank_holds_only_its_shard(cli, family, name):
    path = family(name)[0]
    tensors = gguf_io.read(path).tensors
    outside_layers = {key: tensor.nbytes for key, tensor in tensors.items() if not key.startswith("blk.")}

    def planned(*flags):
        outcome = cli("plan", "-m", path, "-c", 8192, "-ctk", "f32", "-ctv", "f32", "--json", *flags)
        return json.loads(outcome.out)["parts"]

    (whole,) = planned()
    for rank, part in enumerate(planned("-sm", "tensor", "--ranks", 2)):
        # Every rank holds the embeddings, and only rank 0 holds the output layer.
        unsharded = sum(size for key, size in outside_layers.items() if rank == 0 or key != "output.weight")
        assert part["weights_bytes"] - unsharded <= 0.6 * (whole["weights_bytes"] - sum(outside_layers.values()))
        assert part["kv_bytes"] <= 0.6 * whole["kv_bytes"]
    first, second = planned("-sm", "context", "--ranks", 2)
    assert max(first["kv_bytes"], second["kv_bytes"]) <= 0.6 * whole["kv_bytes"]
    assert "rank 1:\nweights" in cli("plan", "-m", path, "--ranks", 2, "--for", "b580").out


def test_what_cannot_be_divided_is_refused_with_the_counts_that_work(cli, family, llama_cpp, smollm_gguf, tmp_path):
    blocks = llama_cpp_quantize(llama_cpp, family("qwen2")[0], tmp_path / "blocks.gguf", "Q4_K_M")
    for path, flags, fault in [
        (
            smollm_gguf("q8_0"),
            "--ranks 2",
            "3 KV heads do not divide among 2 ranks; the rank counts that work are 3, and",
        ),
        (blocks, "--ranks 2", "cut through the q4_k blocks .* no count of ranks above 1 works"),
        (blocks, "-sm layer --ranks 2", "need -sm tensor or -sm context"),
        (blocks, "-sm tensor", "needs several ranks"),
        (blocks, "-sm context --ranks 2 -ngl 1", "cannot be combined"),
        (blocks, f"-sm context --ranks 2 --prompt-cache {tmp_path}/cache", "cannot be combined"),
    ]:
        status, _, err = cli("run", "-m", path, "-p", "a", *flags.split())
        assert status == 1 and re.fullmatch(f"error: .*{fault}.*\n", err)


def test_a_follower_reports_a_command_that_it_does_not_know():
    """Rank 0 would otherwise wait for ever for the reply."""
    follower = Follower(RankId(rank=1, size=2, local_rank=1, local_size=2), leader=None)
    with pytest.raises(syclama.Error, match="unknown command 'sing'"):
        follower.run_command(["sing", 0])


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize("victim", [0, 1])
def test_killing_a_rank_stops_the_other_with_one_message(tiny, victim):
    flags = "-p", "It was", "-c", "4096", "--ignore-eos", "-sm", "tensor", "-dev", "cpu,cpu"
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*SYCLAMA, "run", "-m", tiny.path, *flags], **streams) as process:
        try:
            assert len(process.stdout.read(20)) == 20
            (follower,) = map(int, Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split())
            os.kill([process.pid, follower][victim], signal.SIGKILL)
            # Both ranks hold standard error, so it ends only when both have.
            err = process.communicate(timeout=20)[1].decode()
        finally:
            process.kill()
    assert process.returncode == (1 if victim else -signal.SIGKILL)
    assert err.splitlines()[1:] == ["", f"error: rank {victim} has died, so the other ranks have stopped"]
    deadline = time.monotonic() + 5
    while is_running(follower):
        assert time.monotonic() < deadline


def test_under_the_users_mpiexec(cli, tiny):
    flags = ["run", "-m", str(tiny.path), "-p", "It was", "-n", "12", "--temp", "0", "-ctk", "f32", "-ctv", "f32"]
    folder = Path(sys.executable).parent
    environment = os.environ | {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}", "I_MPI_FABRICS": "shm"}
    command = [
        folder / "mpiexec",
        "-bootstrap",
        "fork",
        "-hosts",
        "127.0.0.1",
        "-n",
        "2",
        *SYCLAMA,
        *flags,
        "-sm",
        "context",
    ]
    result = subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=200, stdin=subprocess.DEVNULL
    )
    assert (result.returncode, result.stdout) == (0, cli(*flags).out), result.stderr
    assert "split by context" in result.stderr


def test_a_server_on_two_ranks_shares_prefixes(tiny):
    prompt = random_tokens(200)
    context = tiny.model.context(256, "f32", "f32")
    with serving("-m", tiny.path, "-sm", "context", "--ranks", 2, "-ctk", "f32", "-ctv", "f32") as server:
        for length, cached in ((200, 0), (150, 149)):
            answer = server.client.completions.create(
                model="", prompt=prompt[:length], n=2, max_tokens=1, logprobs=0, temperature=0
            )
            context.truncate(0)
            logits = context.eval(prompt[:length])
            expected = logits.max() - np.logaddexp.reduce(logits)
            assert [choice.logprobs.token_logprobs[0] for choice in answer.choices] == pytest.approx(
                [expected] * 2, abs=1e-3
            )
            assert answer.usage.prompt_tokens_details.cached_tokens == cached


def test_the_benchmark_starts_its_ranks(tiny):
    command = [Path(sys.executable).with_name("syclama-bench"), "-m", tiny.path, "-sm", "tensor", "-dev", "cpu,cpu"]
    result = subprocess.run(
        [*command, "-p", "8", "-n", "2", "-d", "1030", "-r", "1", "-o", "json"], capture_output=True, timeout=200
    )
    assert [(row["split_mode"], row["devices"].count("/")) for row in json.loads(result.stdout)] == [("tensor", 1)] * 2
