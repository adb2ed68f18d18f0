"""Models and texts for tests, and the reference results that `transformers` computes for them."""

import copy
from pathlib import Path

import numpy as np

import gguf_io

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "vocab.json",
    "merges.txt",
    "model.safetensors",
)
PROSE = Path(__file__).parents[1] / "data" / "prose.txt"
TEMPLATE = PROSE.with_name("tools.jinja")

TINY_LLAMA = {
    "vocab_size": 320,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
}
# With this gain, attention scores have a standard deviation near 3. With the usual small weights, attention is almost
# uniform, and a wrong RoPE or mask would go unnoticed.
QUERY_KEY_GAIN = 1.7


def save_tiny_llama(folder, seed=0, **overrides):
    """Save a seeded random `LlamaForCausalLM`, with no tokenizer, and return it."""
    import torch
    import transformers

    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**TINY_LLAMA | overrides)).eval()
    model.requires_grad_(False)
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        if weight.ndim == 1:
            weight.uniform_(0.7, 1.3, generator=generator)
        else:
            gain = QUERY_KEY_GAIN if name.endswith(("q_proj.weight", "k_proj.weight")) else 1.0
            weight.normal_(0.0, gain * weight.shape[1] ** -0.5, generator=generator)
    model.save_pretrained(folder)
    return model


def transformers_logits(model, tokens, positions=None):
    """Return the float32 logits of a `transformers` model, [tokens, vocabulary]."""
    import torch

    ids = torch.tensor([[int(token) for token in tokens]])
    position_ids = None if positions is None else torch.tensor([[int(position) for position in positions]])
    with torch.no_grad():
        # Without a mask, transformers takes a gap in the positions for the start of another sequence.
        return model(ids, torch.ones_like(ids), position_ids).logits[0].float().numpy()


def greedy(model, prompt, count, positions=None):
    """Return the `count` tokens that a `transformers` model generates greedily after `prompt`."""
    tokens = list(prompt)
    for _ in range(count):
        logits = transformers_logits(model, tokens, positions[: len(tokens)] if positions else None)
        tokens.append(int(logits[-1].argmax()))
    return tokens[len(prompt) :]


def with_weights_of(path, model):
    """Return a copy of `model` in which the `gguf` library has rounded each weight to its type in the file."""
    import gguf
    import torch

    types = {tensor.name: tensor.tensor_type for tensor in gguf.GGUFReader(path).tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    rounded = copy.deepcopy(model)
    for name, weight in rounded.named_parameters():
        kind = types[names.get_name(name, [".weight"])]
        weight.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind)))
    return rounded


def edited_copy(source, target, metadata=(), tensors=()):
    """Copy a GGUF file with changes, and return `target`.

    `metadata` maps keys to new values, and `tensors` maps names to (type, shape, data). None removes an entry.
    """
    file = gguf_io.read(source)
    values = {**file.metadata, **dict(metadata)}
    contents = {name: (tensor.type, tensor.shape, tensor.data) for name, tensor in file.tensors.items()} | dict(tensors)
    kept = [gguf_io.LazyTensor(name, *entry[:2], entry[2].copy) for name, entry in contents.items() if entry]
    gguf_io.write(target, {key: value for key, value in values.items() if value is not None}, kept)
    return target


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(TINY_LLAMA["vocab_size"], size=count).tolist()


def worst_nmse(found, expected):
    """Return the normalized mean squared error of the worst row. One wrong token would vanish in a mean."""
    assert found.shape == expected.shape
    worst = (np.square(found - expected).sum(-1) / np.square(expected).sum(-1)).max()
    # Python's max and sorted would drop a NaN, and a test that wants a difference would take it for one.
    assert not np.isnan(worst)
    return worst
