"""Small Qwen3-VL, 3.5 and 4 models. Their encoder has patches of 16, and heads of 72 as the larger real ones do."""

import copy
from functools import partial

from tests.support.families import FAMILIES, RECENT, SIZES
from tests.support.vision_family import VisionFamily

TOKEN_SIZE = 32  # A token stands for a square of this many pixels a side.
IMAGE_PROCESSOR = {
    "image_mean": [0.4, 0.5, 0.6],
    "image_std": [0.3, 0.5, 0.4],
    "patch_size": 16,
    "size": {"shortest_edge": 4 * TOKEN_SIZE**2, "longest_edge": 2048 * TOKEN_SIZE**2},
}
_VISION_SIZES = {
    "depth": 3,
    "hidden_size": 288,
    "intermediate_size": 208,
    "num_heads": 4,
    "out_hidden_size": SIZES["hidden_size"],
    "num_position_embeddings": 36,
}
# The base is small, so that even the last pairs turn noticeably within a small image.
_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [11, 11, 10]}}
# Each token goes to all experts, because a rounding error that tips the choice of one would become a large error.
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 6, "moe_intermediate_size": 256}
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}{% endfor %}"
    "{% endif %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def image_processor(**overrides):
    from transformers import Qwen2VLImageProcessorPil

    return Qwen2VLImageProcessorPil(**copy.deepcopy(IMAGE_PROCESSOR | overrides))


def _make(kind, text_settings, vision_settings, token_ids):
    import transformers

    architecture = getattr(transformers, f"{kind}ForConditionalGeneration")
    config = architecture.config_class(
        text_config=copy.deepcopy(SIZES | text_settings),
        vision_config=_VISION_SIZES | vision_settings,
        image_token_id=token_ids["<|image_pad|>"],
        video_token_id=token_ids["<|video_pad|>"],
        vision_start_token_id=token_ids["<|vision_start|>"],
        vision_end_token_id=token_ids["<|vision_end|>"],
        attn_implementation="eager",
    )
    return architecture(config)


def _image_inputs(model, input_ids, tiles):
    inputs = image_processor()(list(tiles), do_resize=False, input_data_format="channels_last", return_tensors="pt")
    return {**inputs, "mm_token_type_ids": (input_ids == model.config.image_token_id).int()}


def _adjust(model):
    """Undo what `randomize` does to all norms of Qwen 3.5 and 4: the encoder's do not add 1 to their weights."""
    for name, weight in model.model.visual.named_parameters():
        if model.config.model_type.startswith(("qwen3_5", "qwen4")) and "norm" in name and name.endswith("weight"):
            weight += 1


def _family(kind, text_settings, **vision_settings):
    return VisionFamily(
        make=partial(_make, kind, text_settings, vision_settings),
        image_inputs=_image_inputs,
        tokenizer="qwen35",
        special_tokens=["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"],
        chat_template=_TEMPLATE,
        image_processor=IMAGE_PROCESSOR,
        adjust=_adjust,
    )


QWEN3VL = _family("Qwen3VL", _ROPE | {"num_hidden_layers": 3}, deepstack_visual_indexes=[0, 1])
QWEN3VLMOE = _family("Qwen3VLMoe", _ROPE | _EXPERTS, deepstack_visual_indexes=[1])
QWEN35 = _family("Qwen3_5", FAMILIES["qwen35"][1])
QWEN35MOE = _family("Qwen3_5Moe", FAMILIES["qwen35moe"][1] | _EXPERTS)
QWEN4 = _family(*RECENT["qwen4"])
QWEN4MOE = _family("Qwen4Moe", RECENT["qwen4moe"][1] | _EXPERTS)
QWEN4EXP = _family("Qwen4Exp", RECENT["qwen4exp"][1] | _EXPERTS)
