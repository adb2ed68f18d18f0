"""Small models with a draft head for speculative decoding, and the head's logits as `transformers` computes them.

A head is either a multi-token prediction (MTP) block, or Gemma 4's assistant.
"""

import copy
import functools

import gguf_io
from tests.support.families import GEMMA4, SIZES, WINDOW, make_family, randomize
from tests.support.vocabularies import save_tokenizer

# Qwen's checkpoints have their own names for the parts of an MTP block.
_QWEN_NAMES = {"eh_proj": "fc", "enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "post_norm": "norm"}


def _weaken_layers(model):
    """Shrink each layer's output. The next token then depends mostly on the last one, so a head can predict it."""
    for name, weight in model.named_parameters():
        if any(part in name for part in ("o_proj", "out_proj", "down_proj")):
            weight *= 0.004


def save_with_head(folder, name, good=False):
    """Save a family's model with an MTP block. Return the GGUF file, the `transformers` model and its `MtpLayer`.

    The head is random, unless `good` asks for one that usually predicts the model's next token.
    """
    import safetensors.torch
    import torch
    from transformers.modeling_layers import MtpLayer

    model = make_family(name)
    config = copy.deepcopy(model.config)
    is_qwen = name.startswith("qwen")
    head = MtpLayer(config, type(model.model.layers[1]), type(model.model.norm), 1)
    randomize(head, seed=1)
    if good:
        # The head passes the token's embedding through, and ends with the model's own norm.
        _weaken_layers(model)
        _weaken_layers(head)
        head.eh_proj.weight.copy_(torch.eye(config.hidden_size, 2 * config.hidden_size))
        head.enorm.weight.fill_(0.0 if is_qwen else 1.0)  # Qwen adds 1 to a norm's weights.
        head.post_norm.weight.copy_(model.model.norm.weight)
    model.save_pretrained(folder)
    save_tokenizer(folder, "llama-bpe")
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    for key, values in head.state_dict().items():
        first, _, rest = key.partition(".")
        if is_qwen:
            weights[f"mtp.{_QWEN_NAMES.get(first, 'layers.0')}.{rest}"] = values
        else:
            source_name = key.replace("mtp_block.", "").replace("post_norm", "shared_head.norm")
            weights[f"model.layers.{config.num_hidden_layers}.{source_name}"] = values
    safetensors.torch.save_file({key: each.clone() for key, each in weights.items()}, folder / "model.safetensors")
    gguf_io.convert(folder, folder / "model.gguf", "f32")
    return folder / "model.gguf", model, head


def head_logits(model, head, tokens, count):
    """Return the MTP block's logits for each of `count` greedy draft tokens after `tokens`."""
    import torch

    with torch.no_grad():
        hidden = model.model(torch.tensor([tokens[:-1]])).last_hidden_state
        tokens = list(tokens)
        rows = []
        for _ in range(count):
            positions = torch.arange(1, len(tokens))[None]
            embedded = model.model.embed_tokens(torch.tensor([tokens[1:]]))
            # Qwen 3.5 has multimodal RoPE, which takes three positions for each token.
            rope_positions = positions.expand(3, 1, -1) if "qwen3_5" in model.config.model_type else positions
            mask = torch.full((positions.numel(),) * 2, -torch.inf).triu(1)[None, None]
            out = head(embedded, hidden, model.model.rotary_emb(embedded, rope_positions), mask, positions, None)
            rows.append(model.lm_head(out[0, -1]).numpy())
            hidden = torch.cat([hidden, out[:, -1:]], 1)
            tokens.append(int(rows[-1].argmax()))
    return rows


@functools.cache
def save_assistant(folder):
    """Save an assistant for the `gemma4` family. Return its GGUF file and its `transformers` model."""
    import transformers

    changes = {"hidden_size": 128, "vocab_size_per_layer_input": 0, "final_logit_softcapping": None}
    text = transformers.Gemma4TextConfig(**SIZES | GEMMA4 | changes, num_kv_shared_layers=2)
    config = transformers.Gemma4AssistantConfig(text_config=text, backbone_hidden_size=SIZES["hidden_size"])
    assistant = randomize(transformers.Gemma4AssistantForCausalLM(config), seed=2)
    assistant.save_pretrained(folder)
    save_tokenizer(folder, "gemma4")
    gguf_io.convert(folder, folder / "assistant.gguf", "f32")
    return folder / "assistant.gguf", assistant


def assistant_logits(model, assistant, tokens, count):
    """Return the assistant's logits for each of `count` greedy draft tokens after `tokens`."""
    import torch

    with torch.no_grad():
        out = model.model(torch.tensor([tokens[:-1]]), return_shared_kv_states=True)
        hidden = out.last_hidden_state[:, -1:]
        shared = dict(out.shared_kv_states)
        # A real cache holds only the window.
        shared["sliding_attention"] = tuple(side[:, :, -WINDOW:] for side in shared["sliding_attention"])
        token = tokens[-1]
        rows = []
        for _ in range(count):
            both = torch.cat([model.model.embed_tokens(torch.tensor([[token]])), hidden], -1)
            out = assistant(inputs_embeds=both, position_ids=torch.tensor([[len(tokens) - 1]]), shared_kv_states=shared)
            rows.append(out.logits[0, 0].numpy())
            hidden = out.last_hidden_state
            token = int(rows[-1].argmax())
    return rows
