"""A small Qwen 4 with an MTP head, and the head's logits as `transformers` computes them."""

import safetensors.torch
import torch
from transformers.masking_utils import create_compression_mask
from transformers.modeling_layers import MtpLayerHC

import gguf_io
from tests.support.families import randomize, save_family

# Checkpoints have their own names for the parts of the head.
_NAMES = {
    "e_proj": "fc_embedding",
    "h_proj": "fc_hidden",
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "mtp_block": "layers.0",
    "hyper_connection_mixer": "hyper_connection_mixer",
}
_ATTENTION_LAYER = 1


def save_with_head(folder, name):
    """Save a family's model with a random head. Return the GGUF file, the `transformers` model and the head."""
    model = save_family(folder, name)
    layer = model.model.layers[_ATTENTION_LAYER]
    norm_class = type(layer.self_attn.q_norm)
    mixer_class = type(model.model.hyper_connection_mixer)
    head = randomize(MtpLayerHC(model.config, type(layer), norm_class, mixer_class, _ATTENTION_LAYER), seed=1)
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    for key, values in head.state_dict().items():
        first, _, rest = key.partition(".")
        weights[f"mtp.{_NAMES[first]}.{rest}"] = values
    safetensors.torch.save_file({key: each.clone() for key, each in weights.items()}, folder / "model.safetensors")
    gguf_io.convert(folder, folder / "model.gguf", "f32")
    return folder / "model.gguf", model, head


def _with_streams(module, *arguments):
    """Call a model or a head. Return its result, and the streams that its final mixer was given."""
    seen = []
    with module.hyper_connection_mixer.register_forward_pre_hook(lambda mixer, inputs: seen.append(inputs[0])):
        return module(*arguments), seen[0]


@torch.no_grad()
def head_logits(model, head, tokens, count):
    """Return the head's logits for each of `count` greedy draft tokens after `tokens`."""
    _, streams = _with_streams(model.model, torch.tensor([tokens[:-1]]))
    tokens = list(tokens)
    rows = []
    for _ in range(count):
        positions = torch.arange(1, len(tokens))[None]
        embedded = model.model.embed_tokens(torch.tensor([tokens[1:]]))
        angles = model.model.rotary_emb(embedded, positions.expand(3, 1, -1))
        mask = create_compression_mask(config=model.config, inputs_embeds=embedded, attention_mask=None, cache=None)
        out, own_streams = _with_streams(head, embedded, streams, angles, mask, positions, None)
        rows.append(model.lm_head(out[0, -1]).numpy())
        streams = torch.cat([streams, own_streams[:, -1:]], 1)
        tokens.append(int(rows[-1].argmax()))
    return rows
