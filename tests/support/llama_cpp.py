"""Wrappers around llama.cpp's programs, whose results the tests compare with syclama's.

The first argument of each is the `llama_cpp` fixture, which finds a program by its name.
"""

import json
import os
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np


def llama_cpp_logits(llama_cpp, model, prompt, *options):
    """Return the prompt's tokens and the last one's logits. `options`, such as "-ctk", "q8_0", go to `llama-debug`."""
    with tempfile.TemporaryDirectory() as folder:
        saving = ["--save-logits", "--logits-output-dir", folder]
        # The prompt goes in as an argument because -f drops a final newline.
        _run(llama_cpp("llama-debug"), "-m", model, "-p", prompt, "--no-escape", "--no-warmup", *saving, *options)
        stem = Path(folder) / f"llamacpp-{Path(model).stem}"
        return np.fromfile(f"{stem}-tokens.bin", np.int32).tolist(), np.fromfile(f"{stem}.bin", np.float32)


def llama_cpp_tokens(llama_cpp, model, text, special=False):
    options = [] if special else ["--no-parse-special"]
    result = _run(llama_cpp("llama-tokenize"), "-m", model, "--stdin", "--ids", "--no-escape", *options, stdin=text)
    return json.loads(result.stdout)


def llama_cpp_embeddings(llama_cpp, model, lines):
    options = "-p", lines, "--no-escape", "--embd-output-format", "array"
    command = llama_cpp("llama-embedding"), "-m", model, *options
    return np.array(json.loads(_complete_output(lambda: _run(*command).stdout.decode(), "]]")))


def llama_cpp_end_ids(llama_cpp, model):
    """Return the tokens at which llama.cpp ends generation."""
    log = _run(llama_cpp("llama-tokenize"), "-m", model, "-p", "a", "--ids").stderr.decode(errors="replace")
    return {int(line.split("=")[1].split()[0]) for line in log.splitlines() if "print_info: EOG token" in line}


def llama_cpp_perplexity(llama_cpp, model, text_file, *options):
    return final_estimate(
        _complete_output(lambda: _run_perplexity(llama_cpp, model, text_file, *options), "Final estimate")
    )


def llama_cpp_log_probabilities(llama_cpp, model, text_file, n_ctx, n_chunks):
    """Return the chunks' tokens, and the log probabilities after each token in the second half of each chunk.

    Each row has its own constant added, and is clipped at 16 below the likeliest token's.
    """
    with tempfile.NamedTemporaryFile() as saved:
        # Batches of 32 or more would go to BLAS in f32, in the builds that have it, and not to the type's own kernels.
        sizes = "-c", str(n_ctx), "-b", str(n_ctx), "-ub", "16", "--chunks", str(n_chunks), "-fa", "off"
        _run_perplexity(llama_cpp, model, text_file, *sizes, "--kl-divergence-base", saved.name)
        contents = Path(saved.name).read_bytes()
    # The file has an 8-byte magic, three int32 sizes, the tokens, and then the rows. A row is an f32 scale, an f32
    # minimum, and a uint16 for each token of the vocabulary, padded to an even number.
    _, n_vocab, n_chunks = np.frombuffer(contents, np.int32, 3, 8)
    tokens = np.frombuffer(contents, np.int32, n_chunks * n_ctx, 20).reshape(n_chunks, n_ctx)
    rows = np.frombuffer(contents, np.uint16, offset=20 + tokens.nbytes).reshape(-1, 4 + n_vocab + n_vocab % 2)
    scales = rows[:, :2].copy().view(np.float32)
    return tokens, scales * rows[:, 4 : 4 + n_vocab]


def native_logits(model, text_file, n_ctx, n_chunks):
    """Return the same tokens, and logits, from llama-cpp-python. It is compiled for this machine and much faster."""
    from llama_cpp import Llama

    llama = Llama(str(model), n_ctx=n_ctx, logits_all=True, n_threads=1, n_threads_batch=1, verbose=False)
    chunks = np.reshape(llama.tokenize(text_file.read_bytes())[: n_chunks * n_ctx], (n_chunks, n_ctx))
    bos = llama.tokenize(b"")  # This is empty if the model adds no BOS.
    rows = []
    for chunk in chunks.tolist():
        llama.reset()
        llama.eval(bos + chunk[len(bos) :])
        rows.append(llama.scores[n_ctx // 2 : n_ctx - 1].copy())
    return chunks, np.concatenate(rows)


def llama_cpp_importance(llama_cpp, model, text_file, output):
    """Write an importance matrix, which llama-quantize needs for the smallest types."""
    _run(llama_cpp("llama-imatrix"), "-m", model, "-f", text_file, "-c", "256", "--chunks", "2", "-o", output)
    return output


def llama_cpp_quantize(llama_cpp, model, output, kind, *options):
    _run(llama_cpp("llama-quantize"), *options, model, output, kind)
    return output


def final_estimate(output):
    """Return the perplexity and its error from output in llama-perplexity's format."""
    return tuple(map(float, re.search(r"Final estimate: PPL = (\S+) \+/- (\S+)", output).groups()))


def _run_perplexity(llama_cpp, model, text_file, *options):
    result = _run(llama_cpp("llama-perplexity"), "-m", model, "-f", text_file, "--no-escape", "--no-warmup", *options)
    return (result.stdout + result.stderr).decode(errors="replace")


def llama_cpp_completion(llama_cpp, model, prompt, *options):
    plain = "-no-cnv", "--no-display-prompt", "--no-warmup"
    command = llama_cpp("llama-completion"), "-m", model, "-p", prompt, *plain, *options
    return _complete_output(lambda: _run(*command).stdout.decode(), r"\n\n\Z").removesuffix("\n\n")


def _complete_output(run, ending):
    """Return the output of `run`, and retry if the pattern `ending` is missing from it.

    llama.cpp prints from a thread that it does not wait for at exit, so on a busy machine the end can be lost.
    """
    for _ in range(5):
        output = run()
        if re.search(ending, output):
            break
    return output


def _run(*command, stdin=""):
    environment = os.environ | {"LLAMA_ARG_THREADS": "1"}  # Two test workers share the cores.
    result = subprocess.run(command, input=stdin.encode(), capture_output=True, timeout=300, env=environment)
    assert result.returncode == 0, result.stderr.decode(errors="replace")[-2000:]
    return result
