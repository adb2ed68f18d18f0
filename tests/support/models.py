"""Models and text to test with, and what `transformers` makes of them."""

from pathlib import Path

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROSE = Path(__file__).parents[1] / "data" / "prose.txt"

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
# Scores then have a standard deviation near 3. With the usual small weights attention is almost uniform, and a
# wrong RoPE or mask goes unseen.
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


def transformers_logits(model, tokens):
    """Float32 logits, [tokens, vocabulary]."""
    import torch

    with torch.no_grad():
        return model(torch.tensor([[int(token) for token in tokens]])).logits[0].float().numpy()
