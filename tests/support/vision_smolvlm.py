"""A small SmolVLM. A tile has 8 x 8 patches and becomes 16 tokens, and an image has up to 4 tiles and an overview."""

from tests.support.families import SIZES
from tests.support.vision_family import VisionFamily, normalized

TILE_SIZE = 64
VISION_SIZES = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": TILE_SIZE,
    "patch_size": 8,
}
IMAGE_PROCESSOR = {
    "image_mean": [0.4, 0.5, 0.6],
    "image_std": [0.3, 0.5, 0.4],
    "size": {"longest_edge": 2 * TILE_SIZE},
    "max_image_size": {"longest_edge": TILE_SIZE},
}
_TILE_MARKERS = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}: "
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    "{% endif %}<end_of_utterance>\n{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)


def _make(token_ids):
    import transformers

    config = transformers.Idefics3Config(
        text_config=SIZES | {"model_type": "llama"},
        vision_config=dict(VISION_SIZES),
        scale_factor=2,
        image_token_id=token_ids["<image>"],
        pad_token_id=None,
        attn_implementation="eager",
    )
    return transformers.Idefics3ForConditionalGeneration(config)


def _image_inputs(model, input_ids, tiles):
    import torch

    return {"pixel_values": torch.stack([normalized(tile, IMAGE_PROCESSOR) for tile in tiles])[None]}


IDEFICS3 = VisionFamily(
    make=_make,
    image_inputs=_image_inputs,
    tokenizer="llama-bpe",
    special_tokens=["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *_TILE_MARKERS],
    chat_template=_TEMPLATE,
    image_processor=IMAGE_PROCESSOR,
)
