"""Converts the forms in which Qwen3-VL's checkpoints are published."""

import json
import shutil

import pytest
import safetensors.numpy

import gguf_io


@pytest.fixture
def checkpoint(vision_model, tmp_path):
    return shutil.copytree(vision_model("qwen3vlmoe").folder, tmp_path / "checkpoint")


def edit_config(folder, edit):
    config = json.loads((folder / "config.json").read_text())
    edit(config)
    (folder / "config.json").write_text(json.dumps(config))


def test_transposed_experts_and_older_keys_give_the_same_file(vision_model, checkpoint, tmp_path):
    def move_rope(config):
        text = config["text_config"]
        text["rope_scaling"] = text.pop("rope_parameters")
        text["rope_theta"] = text["rope_scaling"].pop("rope_theta")

    edit_config(checkpoint, move_rope)
    tensors = safetensors.numpy.load_file(checkpoint / "model.safetensors")
    experts = {name: values.swapaxes(1, 2).copy() for name, values in tensors.items() if ".experts." in name}
    assert {values.shape for values in experts.values()} == {(6, 256, 512), (6, 256, 256)}
    safetensors.numpy.save_file(tensors | experts, checkpoint / "model.safetensors")
    model, _ = gguf_io.convert(checkpoint, tmp_path / "model.gguf", "f32")
    assert model.read_bytes() == vision_model("qwen3vlmoe").model.read_bytes()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"hidden_act": "silu"}, "hidden_act is silu"),
        ({"rope_parameters": {"rope_theta": 100}}, "rope_theta is 100"),
        ({"deepstack_visual_indexes": [7]}, "should name layers"),
    ],
)
def test_an_encoder_that_a_projector_cannot_describe_is_left_out(checkpoint, tmp_path, caplog, change, reason):
    edit_config(checkpoint, lambda config: config["vision_config"].update(change))
    assert gguf_io.convert(checkpoint, tmp_path / "model.gguf", "f32") == [tmp_path / "model.gguf"]
    assert reason in caplog.text
