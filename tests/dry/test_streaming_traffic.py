"""What a large batch sends to a simulated card whose experts are in host memory."""

import gguf_io
from tests.support import streaming
from tests.support.cards import dry_call


def test_a_large_batch_sends_each_expert_once_and_leaves_none_to_the_cpu(family, tmp_path):
    path = tmp_path / "model.gguf"
    gguf_io.convert(family("qwen3moe")[0].with_suffix(""), path, "q8_0")
    ((prompt, token), allocated, planned), _ = dry_call("b70", streaming.streamed_prompt, path, 2048)

    expected = {}
    for name, tensor in gguf_io.read(path).tensors.items():
        if "_exps" in name:  # Gate and up are one matrix.
            matrix = name.replace("ffn_up", "ffn_gate")
            expected[matrix] = expected.get(matrix, 0) + tensor.nbytes
    assert (prompt["sent"], prompt["cpu jobs"], prompt["pinned"]) == (expected, 0, True)
    # The host waits for the logits alone, and for no layer.
    assert prompt["waits"] and prompt["bytes before waiting"] == prompt["bytes"]
    assert (token["sent"], token["cpu jobs"]) == ({}, len(expected) // 2)
    assert allocated == planned
