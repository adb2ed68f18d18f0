"""Small Gemmas that take images. The window of 24 tokens is shorter than an image."""

import copy
from functools import partial

import numpy as np

from tests.support.families import FAMILIES, SIZES
from tests.support.vision_family import VisionFamily, normalized

PATCH_SIZE = 8
POOL_SIZE = 3
# Gemma 3's image has 12 x 12 patches, and becomes 6 x 6 tokens.
GEMMA3_PROCESSOR = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.5, 0.4], "image_seq_length": 36}
GEMMA4_PROCESSOR = {"image_mean": [0.0] * 3, "image_std": [1.0] * 3, "do_normalize": False}
_BLOCKS = {"intermediate_size": 208, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": PATCH_SIZE}
_GEMMA4_BLOCKS = _BLOCKS | {"num_key_value_heads": 2, "position_embedding_size": 3360}
# The heads of 72 are those of Gemma 3 and of the larger Gemma 4s.
_WIDE_HEADS = {"hidden_size": 144, "head_dim": 72}
_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}START{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}"
    "{% endif %}END\n{% endfor %}{% if add_generation_prompt %}STARTmodel\n{% endif %}"
)


def _template(start, end, image):
    return _TEMPLATE.replace("START", start).replace("END", end).replace("IMAGE", image)


def _text_config(family, **overrides):
    return copy.deepcopy(SIZES | FAMILIES[family][1] | {"pad_token_id": 0} | overrides)


def _with_image_tokens(model, input_ids):
    """Put the model's image token where our prompts have token 0, in place, and return a mask of those places."""
    is_image = input_ids == 0
    input_ids[is_image] = model.config.image_token_id
    return is_image.long()


def _make_gemma3(token_ids):
    import transformers

    config = transformers.Gemma3Config(
        text_config=_text_config("gemma3"),
        vision_config=_BLOCKS | {"hidden_size": 144, "image_size": 12 * PATCH_SIZE, "vision_use_head": False},
        mm_tokens_per_image=GEMMA3_PROCESSOR["image_seq_length"],
        image_token_index=token_ids["<image_soft_token>"],
        attn_implementation="eager",
    )
    return transformers.Gemma3ForConditionalGeneration(config)


def _adjust_gemma3(model):
    # SigLIP's norms do not add 1 to their weights, as the rest of the model's do.
    for name, weight in model.model.vision_tower.named_parameters():
        if weight.ndim == 1 and name.endswith("weight"):
            weight += 1


def _gemma3_inputs(model, input_ids, tiles):
    import torch

    pixel_values = torch.stack([normalized(tile, GEMMA3_PROCESSOR) for tile in tiles])
    return {"pixel_values": pixel_values, "token_type_ids": _with_image_tokens(model, input_ids)}


def _make_gemma4(kind, text_config, vision_config, token_ids):
    import transformers

    config = getattr(transformers, f"{kind}Config")(
        text_config=copy.deepcopy(text_config),
        vision_config=dict(vision_config),
        image_token_id=token_ids["<|image|>"],
        attn_implementation="eager",
    )
    return getattr(transformers, f"{kind}ForConditionalGeneration")(config)


def _adjust_gemma4(model):
    """Give the clipped layers bounds that bite, and the standardized model values that pass FP16 when pooled."""
    tower = model.model.vision_tower
    tower.patch_embedder.position_embedding_table.mul_(6)
    for index, layer in enumerate(tower.encoder.layers):
        clipped = [module for module in layer.modules() if getattr(module, "use_clipped_linears", False)]
        for number, linear in enumerate(clipped):
            # In the first layer, Q, K and V have the same bounds for their input. In the second, they do not.
            linear.input_min.fill_(-1.5 - 0.1 * index * number)
            linear.input_max.fill_(1.2)
            linear.output_min.fill_(-1.0 - 0.1 * number)
            linear.output_max.fill_(1.4 if number else np.inf)
    if tower.config.standardize:
        # All that is added to the residual stream grows alike, so each part keeps its share of the result.
        for name, weight in tower.named_parameters():
            if name.startswith("patch_embedder.") or ".post_" in name:
                weight.mul_(4000)
        tower.std_bias.mul_(1e5)
        tower.std_scale.mul_(1e-5)


def _patches(tiles, size):
    """Return each tile's patches as `transformers` takes them, and their columns and rows. Both are padded."""
    import torch
    from transformers.models.gemma4.image_processing_pil_gemma4 import convert_image_to_patches

    values = [
        torch.tensor(convert_image_to_patches(normalized(tile, GEMMA4_PROCESSOR).numpy(), size)) for tile in tiles
    ]
    grids = [np.indices((tile.shape[0] // size, tile.shape[1] // size)) for tile in tiles]
    positions = [torch.tensor(grid[::-1].reshape(2, -1).T.copy()) for grid in grids]
    pad = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
    return {"pixel_values": pad(values), "image_position_ids": pad(positions, padding_value=-1)}


def _gemma4_inputs(model, input_ids, tiles):
    return _patches(tiles, PATCH_SIZE) | {"mm_token_type_ids": _with_image_tokens(model, input_ids)}


def _unified_inputs(model, input_ids, tiles):
    import torch

    # Left to itself, `forward` is two-way in all layers. `generate` passes it these masks, which agree with llama.cpp.
    masks = model.create_masks_for_generate(
        model.config,
        inputs_embeds=torch.zeros(*input_ids.shape, 1),
        attention_mask=None,
        cache=None,
        position_ids=None,
        mm_token_type_ids=_with_image_tokens(model, input_ids),
    )
    return _patches(tiles, PATCH_SIZE * POOL_SIZE) | {"attention_mask": masks}


GEMMA3 = VisionFamily(
    make=_make_gemma3,
    image_inputs=_gemma3_inputs,
    tokenizer="gemma3",
    special_tokens=["<start_of_image>", "<end_of_image>", "<image_soft_token>"],
    chat_template=_template("<start_of_turn>", "<end_of_turn>", "<start_of_image>"),
    image_processor=GEMMA3_PROCESSOR,
    adjust=_adjust_gemma3,
)
# This is like E2B and E4B: causal, with per-layer embeddings, shared KV and clipped linear layers.
GEMMA4_CAUSAL = VisionFamily(
    make=partial(
        _make_gemma4,
        "Gemma4",
        _text_config("gemma4"),
        _GEMMA4_BLOCKS | {"hidden_size": 128, "use_clipped_linears": True},
    ),
    image_inputs=_gemma4_inputs,
    tokenizer="gemma4",
    special_tokens=["<|image>", "<image|>", "<|image|>"],
    chat_template=_template("<|turn>", "<turn|>", "<|image|>"),
    image_processor=GEMMA4_PROCESSOR,
    adjust=_adjust_gemma4,
)
# This is like the larger models. A full-attention layer comes first, so that its mask matters to later tokens too.
_TWO_WAY_TEXT = _text_config(
    "gemma4",
    use_bidirectional_attention="vision",
    layer_types=["full_attention", "sliding_attention", "full_attention"],
    num_hidden_layers=3,
    num_kv_shared_layers=0,
    hidden_size_per_layer_input=0,
)
GEMMA4_TWO_WAY = GEMMA4_CAUSAL._replace(
    make=partial(_make_gemma4, "Gemma4", _TWO_WAY_TEXT, _GEMMA4_BLOCKS | _WIDE_HEADS | {"standardize": True}),
)
_UNIFIED_VISION = {"patch_size": PATCH_SIZE, "mm_embed_dim": 256, "output_proj_dims": 256}
GEMMA4_UNIFIED = GEMMA4_CAUSAL._replace(
    make=partial(_make_gemma4, "Gemma4Unified", _TWO_WAY_TEXT, _UNIFIED_VISION),
    image_inputs=_unified_inputs,
    adjust=lambda model: model.model.embed_vision.pos_embedding.mul_(8),
)
