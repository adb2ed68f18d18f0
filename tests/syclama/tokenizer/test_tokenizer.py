"""Compares each kind of tokenizer with Hugging Face's and llama.cpp's, and checks its errors."""

import functools
import json
import random
import re
import string
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import tokenizers

import gguf_io
from gguf_io.conversion.json_config import JsonConfig
from gguf_io.conversion.vocabulary import vocabulary_metadata
from gguf_io.pretokenizers import PRE_TOKENIZERS
from sycl_backend.errors import Error
from syclama.tokenizer import Tokenizer
from tests.support.llama_cpp import llama_cpp_end_ids, llama_cpp_tokens
from tests.support.vocabularies import (
    FAMILY_TOKENS,
    KINDS,
    SAMPLES,
    USER_TOKEN,
    VOCAB_SIZE,
    WORD_SHAPES,
    save_tokenizer,
)


class Case(NamedTuple):
    """A GGUF file, our tokenizer for it, and the Hugging Face tokenizer that it was converted from."""

    path: Path
    ours: Tokenizer
    theirs: tokenizers.Tokenizer


@pytest.fixture(scope="module")
def smollm(smollm_folder, smollm_gguf):
    path = smollm_gguf("f16")
    return Case(
        path, Tokenizer(gguf_io.read(path)), tokenizers.Tokenizer.from_file(str(smollm_folder / "tokenizer.json"))
    )


def converted_keys(folder, kind, n_vocab=VOCAB_SIZE):
    """Return the GGUF metadata that the converter makes of the tokenizer in a folder."""
    return vocabulary_metadata(folder, JsonConfig(folder / "config.json", {"model_type": f"{kind}_text"}), n_vocab)


def opened(path, keys):
    """Write a GGUF file that has only this metadata, and return our tokenizer for it."""
    gguf_io.write(path, {"general.architecture": "llama", **keys}, [])
    return Tokenizer(gguf_io.read(path))


@pytest.fixture(scope="module")
def case_of(tmp_path_factory):
    @functools.cache
    def make(kind):
        folder = tmp_path_factory.mktemp(kind)
        theirs = save_tokenizer(folder, kind)
        return Case(folder / "model.gguf", opened(folder / "model.gguf", converted_keys(folder, kind)), theirs)

    return make


@pytest.fixture(scope="module", params=["smollm", *KINDS])
def case(request, case_of):
    return request.getfixturevalue("smollm") if request.param == "smollm" else case_of(request.param)


def jumble():
    """Return a random mix of the pieces on which pre-tokenizers differ."""
    spaces = [" ", "  ", " " * 9, "\n", "\r\n", "\t"]
    others = ["the", "ll", "e", "'s", "'LL", "1234", "5", ".", "--", "é", "日", "🦙"]
    return "".join(random.Random(0).choices(spaces + others, k=3000))


def with_control_tokens(case):
    control = case.theirs.id_to_token(case.ours.eos_id)
    return f"{control}one {control} two{USER_TOKEN}three{control}{control}"


@pytest.mark.parametrize("text", [*SAMPLES.values(), WORD_SHAPES, jumble()], ids=[*SAMPLES, "shapes", "jumble"])
def test_equals_hugging_face_and_decodes_back(case, text):
    tokens = case.ours.encode(text)
    assert tokens == case.theirs.encode(text).ids
    assert case.ours.decode(tokens) == case.ours.decode(np.array(tokens, np.int32)) == text


@pytest.mark.parametrize("special", [False, True])
def test_equals_llama_cpp(llama_cpp, case, special):
    family_tokens = " a".join(text for texts in FAMILY_TOKENS.values() for text in texts)
    # Builds of llama.cpp differ on whether gpt-4o and tekken keep combining marks in a word.
    shapes = WORD_SHAPES.encode("ascii", "ignore").decode()
    text = "".join([*SAMPLES.values(), shapes, with_control_tokens(case), family_tokens, "</s>", jumble()])
    assert case.ours.encode(text, special) == llama_cpp_tokens(llama_cpp, case.path, text, special)


def test_each_pre_tokenizer_splits_as_in_llama_cpp(llama_cpp, case_of, tmp_path):
    keys = converted_keys(case_of("qwen35").path.parent, "qwen35")
    del keys["tokenizer.ggml.add_bos_token"]
    text = "".join([*SAMPLES.values(), WORD_SHAPES.encode("ascii", "ignore").decode(), jumble()])
    # glm5 is too new for this build of llama.cpp, and its pixtral has since been corrected.
    for name in sorted(PRE_TOKENIZERS.keys() - {"glm5", "pixtral"}):
        # Kimi's publisher ends a word at a capital letter, and llama.cpp does not.
        sample = text.lower() if name == "kimi-k2" else text
        ours = opened(tmp_path / "model.gguf", keys | {"tokenizer.ggml.pre": name}).encode(sample)
        assert np.array_equal(ours, llama_cpp_tokens(llama_cpp, tmp_path / "model.gguf", sample)), name


# This has decomposed accents, marks out of order, Hangul jamo, characters that NFC replaces, and one for NFKC only.
DECOMPOSED = "cafe\u0301 Vie\u0302\u0323t \u1112\u1161\u11ab \u212b \u0958 \uf900 \ufb01n "


def with_normalizer(folder, kind, normalizer):
    """Return a Hugging Face tokenizer with this normalizer, and the metadata that it converts to."""
    theirs = save_tokenizer(folder, kind)
    theirs.normalizer = normalizer
    theirs.save(str(folder / "tokenizer.json"))
    return theirs, converted_keys(folder, kind)


@pytest.mark.parametrize(
    ("name", "kind", "publisher"),
    [
        ("qwen2", "qwen2", "Qwen2Tokenizer"),
        ("deepseek-r1-qwen", "qwen2", "Qwen2Tokenizer"),
        ("qwen35", "qwen35", "Qwen3_5Tokenizer"),
        ("command-r", "gpt-2", "CohereTokenizer"),
        ("gpt-2", "gpt-2", "GPT2Tokenizer"),
    ],
)
def test_a_published_file_is_normalized_as_its_publishers_tokenizer_does(tmp_path, name, kind, publisher):
    import transformers

    theirs, keys = with_normalizer(tmp_path, kind, getattr(transformers, publisher)().backend_tokenizer.normalizer)
    keys.pop("tokenizer.ggml.normalizer.nfc", None)
    ours = opened(tmp_path / "model.gguf", keys | {"tokenizer.ggml.pre": name})
    assert ours.encode(DECOMPOSED) == theirs.encode(DECOMPOSED).ids


@pytest.mark.parametrize("kind", ["qwen2", "llama-bpe"])
@pytest.mark.parametrize("normalizer", [tokenizers.normalizers.NFC(), None], ids=["NFC", "none"])
def test_a_converted_file_is_normalized_as_its_checkpoint_is(tmp_path, kind, normalizer):
    theirs, keys = with_normalizer(tmp_path, kind, normalizer)
    # U+0338 composes with ">", but not with the one that ends a marker.
    text = f"{DECOMPOSED}</s>\u0338 a>\u0338{USER_TOKEN}\u0338"
    assert opened(tmp_path / "model.gguf", keys).encode(text, special=True) == theirs.encode(text).ids


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nfc")
    theirs, keys = with_normalizer(folder, "qwen2", tokenizers.normalizers.NFC())
    return Case(folder / "model.gguf", opened(folder / "model.gguf", keys), theirs)


def test_a_guard_does_not_keep_an_accent_from_its_letter(qwen):
    assert qwen.ours.encode("cafe\ufdd0\u0301", guard="\ufdd0") == qwen.theirs.encode("caf\u00e9").ids


def test_a_long_text_is_cut_and_counted_as_normalized(qwen):
    text = DECOMPOSED * 2000
    expected = qwen.theirs.encode(text).ids
    assert qwen.ours.encode(text) == expected
    for count in (1, 3000, len(expected) - 1):
        assert qwen.ours.encode_prefix(text, count) == expected[:count]
    # `surely_exceeds` reads only a text of more than four characters a token.
    words = [piece.decode() for piece in qwen.ours.pieces() if re.fullmatch(rb" [a-z]+", piece)]
    longest_word = max(words, key=len)
    text = (longest_word * 4 + " cafe\u0301") * 2000
    count = len(qwen.theirs.encode(text).ids)
    assert 4 * count < len(text)
    assert not qwen.ours.surely_exceeds(text, count)
    assert qwen.ours.surely_exceeds(text, count // 2)


def test_a_continuation_spells_exactly_its_bytes(case, qwen):
    text = f"{DECOMPOSED}a\u2581b \u2581\u2581"
    for tokenizer in (case.ours, qwen.ours):
        assert b"".join(map(tokenizer.piece, tokenizer.encode_continuation(text))) == text.encode()


@pytest.mark.parametrize("cased", [False, True])
def test_a_published_wordpiece_file_keeps_case_if_its_vocabulary_does(tmp_path, cased):
    letters = string.ascii_letters + "\u00e9" if cased else string.ascii_lowercase
    texts = ["[UNK]", "[CLS]", "[SEP]", *letters, *(f"##{letter}" for letter in letters)]
    theirs = tokenizers.BertWordPieceTokenizer({text: index for index, text in enumerate(texts)}, lowercase=not cased)
    theirs.save(str(tmp_path / "tokenizer.json"))
    keys = {key: value for key, value in converted_keys(tmp_path, "bert").items() if ".normalizer." not in key}
    assert opened(tmp_path / "model.gguf", keys).encode("The Caf\u00e9") == theirs.encode("The Caf\u00e9").ids


def test_phi_3_drops_white_space_after_its_markers(llama_cpp, case_of, tmp_path):
    keys = converted_keys(case_of("sentencepiece").path.parent, "sentencepiece") | {"general.name": "Phi 3.5 or Phi3"}
    keys["tokenizer.ggml.tokens"][-1] = "<|endoftext|>"
    keys["tokenizer.ggml.token_type"][-1] = 3  # This makes it a control token.
    ours = opened(tmp_path / "model.gguf", keys)
    text = f"<s> a{USER_TOKEN}\n the</s>  sea<|endoftext|> of"
    assert ours.encode(text, True) == llama_cpp_tokens(llama_cpp, tmp_path / "model.gguf", text, True)


def test_end_tokens_equal_llama_cpps(llama_cpp, case):
    assert case.ours.end_ids == llama_cpp_end_ids(llama_cpp, case.path)


@pytest.mark.parametrize(
    ("kind", "ends", "shown"),
    [
        ("gpt-4o", {"</s>", "<|return|>", "<|call|>"}, "<|start|><|channel|><|message|><|end|>"),
        ("gemma3", {"<eos>", "<end_of_turn>", "</s>"}, ""),
        ("gemma4", {"<eos>", "<turn|>", "<|tool_response>"}, "<|channel><channel|></s>"),
    ],
)
def test_which_of_a_familys_tokens_end_generation_and_which_are_shown(case_of, kind, ends, shown):
    _, ours, theirs = case_of(kind)
    assert set(map(theirs.id_to_token, ours.end_ids)) == ends
    assert "".join(map(ours.stream().push, map(theirs.token_to_id, [*FAMILY_TOKENS[kind], "</s>"]))) == shown


@pytest.mark.parametrize("kind", KINDS)
def test_the_converter_names_the_kind_as_llama_cpps_does(case_of, kind):
    metadata = gguf_io.read(case_of(kind).path).metadata
    others = {"sentencepiece": ("llama", "default"), "gemma3": ("llama", "default"), "gemma4": ("gemma4", None)}
    assert (metadata["tokenizer.ggml.model"], metadata.get("tokenizer.ggml.pre")) == others.get(kind, ("gpt2", kind))


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama-bpe", {"tokenizer.ggml.pre": "llama3"}),
        ("llama-bpe", {"tokenizer.ggml.pre": "llama-v3"}),
        ("qwen2", {"tokenizer.ggml.pre": "deepseek-r1-qwen"}),
        ("gemma4", {"tokenizer.ggml.add_bos_token": False}),
    ],
)
def test_other_spellings_of_the_same_tokenizer(case_of, tmp_path, kind, changes):
    path, _, theirs = case_of(kind)
    ours = opened(tmp_path / "model.gguf", converted_keys(path.parent, kind) | changes)
    assert ours.encode(SAMPLES["code"]) == theirs.encode(SAMPLES["code"]).ids


def test_a_special_token_with_no_embedding_is_left_out(case_of):
    path, _, theirs = case_of("gemma3")
    tokens = converted_keys(path.parent, "gemma3", theirs.get_vocab_size() - 1)["tokenizer.ggml.tokens"]
    assert tokens[-1] == "<start_of_turn>"


def test_tokens_that_only_the_options_list_are_converted(tmp_path):
    index = save_tokenizer(tmp_path, "qwen2").get_vocab_size()
    options = tmp_path / "tokenizer_config.json"
    options.write_text(json.dumps({"added_tokens_decoder": {index: {"content": "<tts_pad>", "special": True}}}))
    assert opened(tmp_path / "model.gguf", converted_keys(tmp_path, "qwen2")).encode("<tts_pad>", True) == [index]
    options.write_text(json.dumps({"added_tokens_decoder": {"first": {"content": "<tts_pad>"}}}))
    with pytest.raises(gguf_io.FileError, match="should map ids to tokens"):
        converted_keys(tmp_path, "qwen2")


def test_control_tokens_are_text_unless_asked_for(case):
    text = with_control_tokens(case)
    assert case.ours.eos_id not in case.ours.encode(text)
    assert case.ours.encode(text, special=True) == case.theirs.encode(text).ids


def test_bos(case):
    plain = case.theirs.encode("one", add_special_tokens=False).ids
    assert case.ours.encode("one", bos=False) == plain
    assert case.ours.encode("one", bos=True) == [1, *plain]


def test_the_stream_never_splits_a_character(case):
    text = SAMPLES["emoji"] + SAMPLES["cjk"]
    stream = case.ours.stream()
    pieces = [stream.push(token) for token in case.ours.encode(text, bos=False)]
    assert "" in pieces
    assert "".join(pieces).removeprefix(" ") == text
    assert stream.push(case.ours.eos_id) == stream.flush() == ""


def test_an_unfinished_character_is_flushed_as_a_replacement(case):
    stream = case.ours.stream()
    tokens = case.ours.encode("a🦙")[:-1]
    assert "".join(map(stream.push, tokens)).strip() == "a"
    assert stream.flush() == "\ufffd"
    assert case.ours.decode(tokens) == "a\ufffd"


def test_every_smollm_token_decodes_as_in_hugging_face(smollm):
    tokens = list(range(smollm.theirs.get_vocab_size()))
    assert smollm.ours.decode(tokens) == smollm.theirs.decode(tokens, skip_special_tokens=False)


def test_the_prose_is_long_enough_for_deep_contexts(smollm):
    assert len(smollm.ours.encode(SAMPLES["prose"])) >= 2300


def test_bad_input(smollm):
    for token in (-1, 49152, 1.0, "1"):
        with pytest.raises(Error, match="from 0 to 49151"):
            smollm.ours.decode([token])
        with pytest.raises(Error, match="from 0 to 49151"):
            smollm.ours.stream().push(token)
    with pytest.raises(Error, match=r"character 2 is the lone surrogate U\+DCFF"):
        smollm.ours.encode("ab\udcff")
    with pytest.raises(Error, match="should be str"):
        smollm.ours.encode(b"bytes")


def test_a_file_with_no_tokenizer_loads_and_refuses_text(tiny_llama):
    tokenizer = Tokenizer(gguf_io.read(tiny_llama()[0]))
    assert (tokenizer.bos_id, tokenizer.eos_id, tokenizer.add_bos, tokenizer.end_ids) == (None, None, False, set())
    for use in (lambda: tokenizer.encode("a"), lambda: tokenizer.decode([1]), tokenizer.stream):
        with pytest.raises(Error, match="token ids only"):
            use()


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({"model": "t5"}, "'t5' is not supported; these are: gpt2, llama"),
        ({"pre": "novel"}, "'novel' is not supported; these are: gpt-2"),
        ({"pre": None}, "tokenizer.ggml.pre is missing"),
        ({"tokens": [1, 2]}, "tokens should be an array"),
        ({"token_type": [1]}, "1 entries for 3 tokens"),
        ({"merges": ["ab ab"]}, "not in the vocabulary"),
        ({"merges": ["ab"]}, "not in the vocabulary"),
        ({"eos_token_id": 3}, "eos_token_id is 3"),
        ({"model": "llama"}, "scores is missing"),
        ({"model": "gemma4", "merges": None}, "merges is missing"),
        ({"model": "gemma4", "tokens": ["a", "b"], "bos_token_id": 0}, "a merge makes 'ab'"),
        ({}, "no BOS token"),
    ],
)
def test_faults_in_the_file_are_named(tmp_path, changes, fault):
    keys = {"model": "gpt2", "pre": "gpt-2", "tokens": ["a", "b", "ab"], "merges": ["a b"]} | changes
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items() if value is not None}
    gguf_io.write(tmp_path / "model.gguf", {"general.architecture": "llama", **metadata}, [])
    with pytest.raises(Error, match=rf"model\.gguf: .*{fault}"):
        Tokenizer(gguf_io.read(tmp_path / "model.gguf")).encode("ab", bos=True)
