"""Small tokenizers of each supported kind, trained on the test prose and laid out as published ones are."""

import inspect
import json

import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers, processors

from tests.support.models import PROSE

KINDS = ("gpt-2", "llama-bpe", "qwen2", "sentencepiece")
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


def save_tokenizer(folder, kind):
    """Write the tokenizer's files into a checkpoint's folder, and return it. Its BOS is <s> and its EOS </s>."""
    tokenizer = _sentencepiece() if kind == "sentencepiece" else _byte_level(kind)
    tokenizer.add_tokens([tokenizers.AddedToken(USER_TOKEN, normalized=False)])
    if kind in ("llama-bpe", "sentencepiece"):
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": {"content": "</s>"}}))
    return tokenizer


def _train(tokenizer, vocab_size, **options):
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=vocab_size, show_progress=False, **options)
    # Code and numbers are repeated so that they earn merges, without which the pre-tokenizers would all agree.
    tokenizer.train_from_iterator([SAMPLES["prose"], *[SAMPLES["code"], SAMPLES["spaces"]] * 20], trainer)


def _byte_level(kind):
    from transformers.convert_slow_tokenizer import TikTokenConverter
    from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=kind == "llama-bpe"))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    # Trained with no splitting, so that merges would cross any boundary that a pre-tokenizer failed to make.
    _train(tokenizer, 1200, special_tokens=["<unk>", "<s>", "</s>"], initial_alphabet=alphabet, max_token_length=8)
    if kind == "gpt-2":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    else:
        llama3_pattern = inspect.signature(TikTokenConverter).parameters["pattern"].default
        pattern = tokenizers.Regex(llama3_pattern if kind == "llama-bpe" else PRETOKENIZE_REGEX)
        split = pre_tokenizers.Split(pattern, "isolated")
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
