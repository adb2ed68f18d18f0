"""Oclgrind runs kernels again, on the memory that they had in a real case, and watches every access."""

import re
import subprocess

import numpy as np
import pytest

from bench.ops.attention import Attention
from bench.ops.experts import MoeFfn, MulMatId
from bench.ops.recurrent import GatedDeltaNet
from bench.ops.sampling import TopK
from bench.ops.sparse_attention import SparseAttention
from bench.ops.weights import MulMat
from sycl_backend import Pointer, read_cl, round_up
from sycl_backend.launcher import Launcher
from sycl_backend.program import TASKS_IN_GROUP, launch_text
from tests.support.devices import guarded_device

FEATURES = {"sinks": True, "bias": "heads", "alibi": True, "softcap": 5, "rotate": True, "page": 16}
# place_experts is missing, because its addresses come from sums across lanes, which Oclgrind lacks.
ROUTING = {"select_top_k", "count_choices", "sum_counts", "place_choices"}
CENTRING = {"find_centres", "quantize_rows"}
WATCHED_TASKS = {*ROUTING, *CENTRING, "combine", "combine_bf16"}
CASES = [
    (MulMat("q4_k", 32, 3, 512, "rms_norm", accumulate=True, split_k=False), {"rowwise_gpu", "matmul_dot"}),
    (MulMat("q4_0", 32, 17, 160, accumulate=True), {"rowwise_gpu", "matmul_split_k"}),
    (MulMat("f16", 32, 1, 1100, "swiglu"), {"matmul_decode"}),
    (MulMat("q4_k", 32, 1, 512, "rms_norm", accumulate=True), {"matmul_decode"}),
    (MulMatId("mxfp4", 7, 2, 32, 1, 64, extras=True), {"select_top_k", "matmul_decode", "combine"}),
    (MulMat("q8_0", 64, 66, 32, "rms_norm", split_k=False), {"rowwise_gpu", "matmul_xmx"}),
    (MulMatId("mxfp4", 3, 2, 32, 4, 64, extras=True), {*ROUTING, "rowwise_gpu", "matmul_dot", "combine"}),
    (MoeFfn("q4_0", "q4_0", "swiglu", 2, 1, 160, 32, 9), {*ROUTING, "rowwise_gpu", "matmul_grouped", "combine_bf16"}),
    (MulMat("f32", 32, 65, 32, accumulate=True), {"rowwise_gpu", "matmul_float"}),
    (TopK(1, 600, 8), {"top_k"}),
    (GatedDeltaNet(1, 2, 32, 16, 4, "2+1", 2), {"convolve_gpu", "delta_gpu"}),
    # With half of the workspace that it would like, the `tiled` path reads the cache directly.
    (
        Attention(64, 64, 1, 3, 40, 5, "q8_0", "q4_1", "tiled", budget=50, **FEATURES),
        {"attention_tiled_gpu", "merge_gpu"},
    ),
    (Attention(136, 40, 1, 1, 20, 3, "f16", "bf16", "tiled", window=9, budget=50), {"attention_tiled_gpu"}),
    (Attention(160, 64, 1, 3, 270, 2, "q4_0", "q8_0", "split", **FEATURES), {"attention_split_xmx", "merge_gpu"}),
    (Attention(40, 72, 1, 3, 270, 2, "f32", "bf16", "split", **FEATURES), {"attention_split_gpu", "merge_gpu"}),
    (Attention(256, 32, 1, 3, 20, 2, "q4_0", "q8_0", "tiled", page=16, budget=50), {"attention_tiled_gpu"}),
    (Attention(48, 64, 1, 6, 150, 3, "f16", "q4_0", "split", window=140, page=16), {"attention_split_xmx"}),
    (Attention(64, 64, 1, 2, 150, 1, "kv3", "kv2", "split", exact=8), {"attention_split_xmx", "merge_gpu", *CENTRING}),
]


def simulation(device, launch):
    """The launch in Oclgrind's format. Each pointer gets the rest of its buffer, and not a byte more."""
    kernel = launch.kernel
    size = kernel.group_size or TASKS_IN_GROUP
    items = launch.tasks * size if kernel.group_size else round_up(launch.tasks, size)
    lines = ["kernel.cl", launch_text(device.facts, kernel)[1], f"{items} 1 1", f"{size} 1 1"]
    lines += [] if kernel.group_size else [f"<size=4 int> {launch.tasks}"]
    for parameter in kernel.parameters:
        value = launch.arguments[parameter.name]
        if isinstance(value, Pointer):
            data = device.read(value, value.buffer.nbytes - value.offset, np.uint8)
            lines.append(f"<size={data.size} uchar> {' '.join(map(str, data.tolist()))}")
        elif parameter.is_pointer:
            lines.append("<size=1 uchar fill=0>")
        else:
            lines.append(
                f"<size=4 {parameter.declaration}> {value if parameter.declaration == 'float' else int(value)}"
            )
    return "\n".join(lines) + "\n"


@pytest.fixture
def complaints(program, monkeypatch, tmp_path):
    """Runs a case, and returns what Oclgrind said of each kernel."""
    oclgrind = program("oclgrind-kernel")
    said = {}
    prepare = Launcher.__init__
    submit = Launcher.submit

    def run(case, variant, edit=lambda text: text):
        def keep_launches(self, device, launches):
            self.device = device
            self.launches = launches

        def watch(self):
            for launch in self.launches:
                if launch.kernel.group_size or launch.kernel.name in WATCHED_TASKS:
                    text = read_cl(__file__, "for_oclgrind") + edit(launch_text(self.device.facts, launch.kernel)[0])
                    (tmp_path / "kernel.cl").write_text(text, encoding="utf-8")
                    (tmp_path / "launch.sim").write_text(simulation(self.device, launch), encoding="utf-8")
                    options = "--data-races", "--uniform-writes", "--max-errors", "3", "--build-options", "-w"
                    result = subprocess.run(
                        [oclgrind, *options, "launch.sim"], cwd=tmp_path, capture_output=True, text=True, timeout=600
                    )
                    status = f"exit {result.returncode}" if result.returncode else ""
                    said[launch.kernel.name] = (
                        said.get(launch.kernel.name, "")
                        + re.sub(r"\d+ warnings? generated.\n", "", result.stderr)
                        + status
                    )
                prepare(self, self.device, [launch])
                event = submit(self)
                event.wait()
            return event

        monkeypatch.setattr(Launcher, "__init__", keep_launches)
        monkeypatch.setattr(Launcher, "submit", watch)
        case.check(guarded_device(variant))
        return said

    return run


@pytest.mark.parametrize("variant", ["gpu-16", "gpu-8"])
@pytest.mark.parametrize(("case", "kernels"), CASES, ids=range(len(CASES)))
def test_no_race_and_no_access_out_of_range(complaints, case, kernels, variant):
    assert complaints(case, variant) == dict.fromkeys(kernels, "")


@pytest.mark.parametrize(
    ("variant", "name", "kernel"),
    [("gpu-8", "q8_0", "attention_sparse_xmx"), ("gpu-16", "f32", "attention_sparse_gpu")],
)
def test_no_race_in_attention_over_chosen_blocks(complaints, variant, name, kernel):
    """One split takes more slots than fit a step, so its local memory is used again."""
    case = SparseAttention(64, 64, 1, 2, 301, 1, name, name, "sparse", budget=0, blocks=70)
    assert complaints(case, variant) == {kernel: ""}


@pytest.mark.exhaustive
def test_no_race_over_the_centres_of_chosen_blocks(complaints):
    case = SparseAttention(64, 64, 1, 2, 701, 1, "kv4", "kv3", "sparse", budget=0, blocks=170)
    assert complaints(case, "gpu-16") == dict.fromkeys({"attention_sparse_xmx", "merge_gpu", *CENTRING}, "")


@pytest.mark.parametrize("head_size_v", [160, 288], ids=["two slices", "three slices"])
def test_no_race_in_attention_over_staged_keys(complaints, head_size_v):
    case = Attention(32, head_size_v, 1, 2, 34, 2, "q8_0", "f16", "tiled", sinks=True, page=16)
    assert complaints(case, "gpu-16") == {"stage_tiles": "", "attention_tiled_staged": ""}


@pytest.mark.parametrize(("variant", "columns"), [("gpu-8", 64), ("gpu-16", 1088)])
def test_no_race_in_the_int8_matmul(complaints, variant, columns, pytestconfig):
    if columns > 1024 and not pytestconfig.getoption("exhaustive"):
        pytest.skip("a row of two chunks needs --exhaustive")
    said = complaints(MulMat("q4_0", 32, 64, columns, "rms_norm", int8=True), variant)
    assert said == {"rotate_inputs_gpu": "", "requantize_gpu": "", "matmul_int8_xmx": ""}


def test_a_missing_barrier_is_noticed(complaints):
    said = complaints(CASES[0][0], "gpu-8", lambda text: text.replace("BARRIER;", ""))
    assert set(said) == CASES[0][1]
    assert all("data race" in complaint for complaint in said.values())
