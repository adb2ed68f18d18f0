"""Small models with a draft head, and what `transformers` guesses with them."""

import copy
import functools

import gguf_io
from tests.support.families import _GEMMA4, _SIZES, WINDOW, make_family, randomize
from tests.support.vocabularies import save_tokenizer

_QWEN_NAMES = {"eh_proj": "fc", "enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "post_norm": "norm"}


def _quieten(model):
    """Its next token then depends mostly on its last one, which a head can be built to know."""
    for name, weight in model.named_parameters():
        if any(part in name for part in ("o_proj", "out_proj", "down_proj")):
            weight *= 0.004


def save_with_head(folder, name, good=False):
    """Returns the file, the model, and its head as an `MtpLayer`."""
    import safetensors.torch
    import torch
    from transformers.modeling_layers import MtpLayer

    model = make_family(name)
    config, is_qwen = copy.deepcopy(model.config), name.startswith("qwen")
    head = MtpLayer(config, type(model.model.layers[1]), type(model.model.norm), 1)
    randomize(head, seed=1)
    if good:
        _quieten(model), _quieten(head)
        head.eh_proj.weight.copy_(torch.eye(config.hidden_size, 2 * config.hidden_size))
        head.enorm.weight.fill_(float(not is_qwen))
        head.post_norm.weight.copy_(model.model.norm.weight)
    model.save_pretrained(folder)
    save_tokenizer(folder, "llama-bpe")
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    for key, values in head.state_dict().items():
        first, _, rest = key.partition(".")
        if is_qwen:
            weights[f"mtp.{_QWEN_NAMES.get(first, 'layers.0')}.{rest}"] = values
        else:
            own = key.replace("mtp_block.", "").replace("post_norm", "shared_head.norm")
            weights[f"model.layers.{config.num_hidden_layers}.{own}"] = values
    safetensors.torch.save_file({key: each.clone() for key, each in weights.items()}, folder / "model.safetensors")
    gguf_io.convert(folder, folder / "model.gguf", "f32")
    return folder / "model.gguf", model, head


def head_logits(model, head, tokens, count):
    """Of each of `count` greedy guesses after `tokens`."""
    import torch

    with torch.no_grad():
        hidden, tokens, rows = model.model(torch.tensor([tokens[:-1]])).last_hidden_state, list(tokens), []
        for _ in range(count):
            positions = torch.arange(1, len(tokens))[None]
            embedded = model.model.embed_tokens(torch.tensor([tokens[1:]]))
            sections = positions.expand(3, 1, -1) if "qwen3_5" in model.config.model_type else positions
            mask = torch.full((positions.numel(),) * 2, -torch.inf).triu(1)[None, None]
            out = head(embedded, hidden, model.model.rotary_emb(embedded, sections), mask, positions, None)
            rows.append(model.lm_head(out[0, -1]).numpy())
            hidden = torch.cat([hidden, out[:, -1:]], 1)
            tokens.append(int(rows[-1].argmax()))
    return rows


@functools.cache
def save_assistant(folder):
    """For the `gemma4` family."""
    import transformers

    own = {"hidden_size": 128, "vocab_size_per_layer_input": 0, "final_logit_softcapping": None}
    text = transformers.Gemma4TextConfig(**_SIZES | _GEMMA4 | own, num_kv_shared_layers=2)
    config = transformers.Gemma4AssistantConfig(text_config=text, backbone_hidden_size=_SIZES["hidden_size"])
    assistant = randomize(transformers.Gemma4AssistantForCausalLM(config), seed=2)
    assistant.save_pretrained(folder)
    save_tokenizer(folder, "gemma4")
    gguf_io.convert(folder, folder / "assistant.gguf", "f32")
    return folder / "assistant.gguf", assistant


def assistant_logits(model, assistant, tokens, count):
    import torch

    with torch.no_grad():
        out = model.model(torch.tensor([tokens[:-1]]), return_shared_kv_states=True)
        hidden, shared, token, rows = out.last_hidden_state[:, -1:], dict(out.shared_kv_states), tokens[-1], []
        shared["sliding_attention"] = tuple(side[:, :, -WINDOW:] for side in shared["sliding_attention"])  # as cached
        for _ in range(count):
            both = torch.cat([model.model.embed_tokens(torch.tensor([[token]])), hidden], -1)
            out = assistant(inputs_embeds=both, position_ids=torch.tensor([[len(tokens) - 1]]), shared_kv_states=shared)
            rows.append(out.logits[0, 0].numpy())
            hidden, token = out.last_hidden_state, int(rows[-1].argmax())
    return rows
