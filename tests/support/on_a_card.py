"""What runs inside a dry run. It imports little, since each card takes a process of its own."""

import ctypes
import os
import warnings
from dataclasses import asdict

import syclama
from sycl_backend import default_backend
from sycl_backend.onednn import SdpaShape, compiled_sdpa

PATHS = "tiled", "split", "fused", "chunked", "onednn", "auto"


def detected():
    return [asdict(found.facts.hardware) for found in default_backend().devices]


def run_models(files, centred_too):
    """For each card and file: what each setting of --attn took for a prompt, and then what decode took."""
    warnings.simplefilter("error")
    ran = []
    for found in default_backend().devices[:-1]:
        for file in files:
            model, paths = syclama.load(file, found.label), {}
            for path in PATHS:
                context = model.context(1024, "q8_0", "q8_0", attn=path)
                context.eval([1] * 1024)
                paths[path] = context.plans[-1].path
            context.truncate(512)
            context.eval([1] * 5), list(context.generate([1], 3))
            if centred_too:
                context = model.context(1024, "kv4", "kv3", kv_exact=128)
                context.eval([1] * 1020), context.truncate(127), context.eval([1]), context.eval([1])
            ran.append(paths | {"decode": context.plans[-1].path})
    return detected(), ran


def compile_graphs(shapes):
    """oneDNN says on standard output which implementation it takes."""
    device = syclama.KVCache(1, 32, 16)._device
    for shape in shapes:
        print("shape", flush=True)
        print("scratch", compiled_sdpa(device, SdpaShape(**shape)).scratch_bytes, flush=True)
        ctypes.CDLL(None).fflush(None)


def long_prompt(file, n_tokens):
    """The paths, the bytes that were allocated at the end, and the most at any time."""
    model = syclama.load(file)
    device, context = model.device, model.context(n_tokens + 8, "q8_0", "q8_0")
    peak, allocate = [device.allocated_bytes], device.allocate
    device.allocate = lambda *given: (allocate(*given), peak.append(device.allocated_bytes))
    context.eval([1] * n_tokens), context.eval([1])
    return [plan.path for plan in context.plans], device.allocated_bytes, max(peak)


def first_context(file):
    os.environ["SYCLAMA_TUNE"] = "auto"
    try:
        syclama.load(file).context(16)
    except syclama.Error as error:
        return str(error)
