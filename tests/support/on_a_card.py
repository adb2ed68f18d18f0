"""Functions that tests call inside a dry run, where Intel's driver simulates a card and executes nothing.

Each call starts a new process, so this module imports little.
"""

import ctypes
import os
import warnings
from dataclasses import asdict

from PIL import Image

import gguf_io
import syclama
from sycl_backend import default_backend
from sycl_backend.onednn import SdpaShape, compiled_sdpa
from syclama.runtime.encoder import EncoderPlan, EncoderRunner
from syclama.vision import Tile, declare_encoder

PATHS = "tiled", "split", "fused", "chunked", "onednn", "auto"


def detected():
    """Return the `Hardware` of each device as a dict. The CPU comes last."""
    return [asdict(found.facts.hardware) for found in default_backend().devices]


def _attention_paths(model, with_kv4):
    """Return the path that prefill takes under each value of --attn, and the path of decode under "decode"."""
    paths = {}
    for path in PATHS:
        context = model.context(1024, "q8_0", "q8_0", attn=path)
        context.eval([1] * 1024)
        paths[path] = context.plans[-1].path
    context.truncate(512)
    context.eval([1] * 5)
    list(context.generate([1], 3))
    if with_kv4:
        # Truncating into a quantized page, and then completing it, runs the kernels that only kv4 and kv3 have.
        context = model.context(1024, "kv4", "kv3", kv_exact=128)
        context.eval([1] * 1020)
        context.truncate(127)
        context.eval([1])
        context.eval([1])
    return paths | {"decode": context.plans[-1].path}


def run_models(files, with_kv4):
    """Run each model on each card. Return the detected devices, and the attention paths of each run."""
    warnings.simplefilter("error")
    cards = default_backend().devices[:-1]
    runs = [_attention_paths(syclama.load(file, card.label), with_kv4) for card in cards for file in files]
    return detected(), runs


def compile_graphs(shapes):
    """Compile attention for each shape. With ONEDNN_VERBOSE, oneDNN prints which implementation it takes."""
    device = syclama.KVCache(1, 32, 16).storage.device
    for shape in shapes:
        print("shape", flush=True)
        print("scratch", compiled_sdpa(device, SdpaShape(**shape)).scratch_bytes, flush=True)
        ctypes.CDLL(None).fflush(None)


def long_prompt(file, n_tokens):
    """Prefill and decode. Return the attention paths, the bytes allocated at the end, and the most at any time."""
    model = syclama.load(file)
    device = model.device
    context = model.context(n_tokens + 8, "q8_0", "q8_0")
    totals = [device.allocated_bytes]
    allocate = device.allocate

    def allocate_and_record(*arguments):
        allocate(*arguments)
        totals.append(device.allocated_bytes)

    device.allocate = allocate_and_record
    context.eval([1] * n_tokens)
    context.eval([1])
    return [plan.path for plan in context.plans], device.allocated_bytes, max(totals)


def int8_prompt(file):
    """Prefill in int8, in a full batch and a smaller one. Return what was used, and the bytes that this allocated."""
    model = syclama.load(file)
    context = model.context(1024, n_ubatch=512, attn="tiled", int8_prefill="on")
    planned = model.device.allocated_bytes
    context.eval([1] * 600)
    return [use.operation for use in context.int8_uses if use.used], model.device.allocated_bytes - planned


def first_context(file):
    """Make a context with tuning on, and return the message of the error that this raises, if any."""
    os.environ["SYCLAMA_TUNE"] = "auto"
    try:
        syclama.load(file).context(16)
    except syclama.Error as error:
        return str(error)


def encode_images(projectors, max_tokens):
    """Encode a tile with each projector. Return the bytes that each has allocated by then, and those of its plan."""
    warnings.simplefilter("error")
    device = default_backend().open()
    assert device.hardware.kind == "gpu"
    runners = []
    sizes = []
    for path in projectors:
        encoder = declare_encoder(gguf_io.read(path), device.facts)
        before = device.allocated_bytes
        runners.append(EncoderRunner(device, EncoderPlan(encoder, device.facts, max_tokens)))
        pieces = encoder.lay_out(Image.new("RGB", (900, 700)), max_tokens)
        runners[-1].encode([piece for piece in pieces if isinstance(piece, Tile)][:1])
        sizes.append((device.allocated_bytes - before, runners[-1].plan.nbytes))
    return sizes
