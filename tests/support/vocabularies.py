"""Small tokenizers of each supported kind. They are trained on the test prose, and laid out as published ones are."""

import inspect
import json

import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers, processors

from tests.support.models import PROSE

KINDS = ("gpt-2", "gpt-4o", "llama-bpe", "qwen2", "qwen35", "tekken", "sentencepiece", "gemma3", "gemma4")
VOCAB_SIZE = 1280
USER_TOKEN = "<think>"

SAMPLES = {
    "prose": PROSE.read_text(encoding="utf-8"),
    "code": "def f(x):\n\tif x >= 1234567:\r\n        return {'a': [0.5, -1e-9]}  # it's DONE, I'LL say\n\n\n   \n",
    "emoji": "ok 🦙🦙 👩‍👩‍👧‍👦 🇳🇴 ❤️!",
    "cjk": "今天天气很好。東京は晴れです。안녕하세요 １２３",
    "spaces": "  two,     five and a non-breaking\u00a0one, café ",
    "empty": "",
}

# The pre-tokenizers differ on these: changes of case, combining marks, and slashes after punctuation.
WORD_SHAPES = "getHTTPResponse's camelCase DON'T McDonald's नमस्ते दुनिया สวัสดี a://b;\n/c 20251225 "

_TEKKEN_PATTERN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_GPT_4O_PATTERN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
FAMILY_TOKENS = {
    "gpt-4o": ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|return|>", "<|call|>"],
    "qwen35": ["<|im_start|>", "<|im_end|>", "<|endoftext|>", "<|fim_pad|>"],
    "gemma3": ["<start_of_turn>", "<end_of_turn>"],
    "gemma4": ["<|turn>", "<turn|>", "<|channel>", "<channel|>", "<|tool_response>"],
}


def save_tokenizer(folder, kind):
    """Write the tokenizer's files into a checkpoint's folder, and return it. Its BOS is token 1 and its EOS token 2."""
    if kind.startswith("gemma"):
        tokenizer = _gemma(kind)
    elif kind == "sentencepiece":
        tokenizer = _sentencepiece()
    else:
        tokenizer = _byte_level(kind)
    tokenizer.add_tokens([tokenizers.AddedToken(USER_TOKEN, normalized=False)])
    tokenizer.add_special_tokens(FAMILY_TOKENS.get(kind, []))
    bos, eos = map(tokenizer.id_to_token, (1, 2))
    if kind in ("llama-bpe", "tekken", "sentencepiece", "gemma3", "gemma4"):
        tokenizer.post_processor = processors.TemplateProcessing(f"{bos} $A", special_tokens=[(bos, 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": bos, "eos_token": {"content": eos}}))
    return tokenizer


def _train(tokenizer, vocab_size, extra="", **options):
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=vocab_size, show_progress=False, **options)
    # Code and numbers are repeated so that they earn merges, without which the pre-tokenizers would all agree.
    tokenizer.train_from_iterator([SAMPLES["prose"], *[SAMPLES["code"], SAMPLES["spaces"], extra] * 20], trainer)


def _pattern(kind):
    """Return the regular expression with which the real tokenizer of this kind splits text into words."""
    from transformers.convert_slow_tokenizer import TikTokenConverter
    from transformers.models.qwen2 import tokenization_qwen2
    from transformers.models.qwen3_5 import tokenization_qwen3_5

    return {
        "gpt-4o": _GPT_4O_PATTERN,
        "llama-bpe": inspect.signature(TikTokenConverter).parameters["pattern"].default,
        "qwen2": tokenization_qwen2.PRETOKENIZE_REGEX,
        "qwen35": tokenization_qwen3_5.PRETOKENIZE_REGEX,
        "tekken": _TEKKEN_PATTERN,
    }[kind]


def _byte_level(kind):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=kind in ("gpt-4o", "llama-bpe", "tekken")))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    options = {"special_tokens": ["<unk>", "<s>", "</s>"], "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    extra_text = WORD_SHAPES if kind in ("gpt-4o", "qwen35", "tekken") else ""
    # Training does not split words, so merges will cross any boundary that a faulty pre-tokenizer fails to make.
    _train(tokenizer, 1200, extra_text, max_token_length=8, **options)
    if kind == "gpt-2":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    else:
        split = pre_tokenizers.Split(tokenizers.Regex(_pattern(kind)), "isolated")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, tokenizer.pre_tokenizer])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece():
    from transformers.tokenization_utils_base import generate_merges

    trained = tokenizers.Tokenizer(tokenizers.models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    _train(trained, 900)
    pieces = sorted(trained.get_vocab(), key=trained.token_to_id)
    texts = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces, "▁▁", "▁▁▁▁"]
    vocab = {text: index for index, text in enumerate(texts)}
    merges = generate_merges(vocab, {text: -index for text, index in vocab.items()})
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.add_special_tokens(texts[:3])
    return tokenizer


def _gemma(kind):
    from transformers import GemmaTokenizer
    from transformers.tokenization_utils_base import generate_merges

    trained = tokenizers.Tokenizer(tokenizers.models.BPE())
    lines = pre_tokenizers.Split("\n", "removed")
    trained.pre_tokenizer = pre_tokenizers.Sequence([lines, pre_tokenizers.Metaspace(prepend_scheme="never")])
    _train(trained, 900)
    # Runs of blanks merge first, the longest of them before the others. One token spans a space, as in Gemma's own.
    runs = [blank * length for length in (4, 3, 2) for blank in "\n▁"]
    pieces = [*runs, "\n", *sorted(trained.get_vocab(), key=trained.token_to_id), ",▁the"]
    specials = ["<pad>", "<bos>", "<eos>", "<unk>", "<mask>"]
    texts = [*specials, "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    vocab = {text: index for index, text in enumerate(texts)}
    merges = generate_merges(vocab, {text: -index for text, index in vocab.items()})
    tokenizer = GemmaTokenizer(vocab, merges).backend_tokenizer
    if kind == "gemma3":
        tokenizer.add_tokens([tokenizers.AddedToken(text, normalized=False) for text in [*runs, "\n"]])
    return tokenizer
