"""Grammars in llama.cpp's notation accept what they accept there."""

import re

import pytest

import syclama
from tests.support.scripted import scripted_replies


@pytest.fixture(scope="module")
def llm(tiny):
    return syclama.LLM(tiny.model, max_tokens=200, seed=0)


@pytest.mark.parametrize(
    ("grammar", "valid", "invalid"),
    [
        (r"root ::= [\U0001F400-\U0001F43F]+", "🐀🐿", "🐀🦙"),
        (r'root ::= "\u00e9\x41" [\u0100-\u0101\-\]] .', "éA]\n", "éB]\n"),
        ('root ::= item Item\nitem ::= "a"\nItem ::= "b"', "ab", "aa"),
        ('root ::= a-b a_b start\r\na-b ::= "1" # one\r\na_b ::= "2"\r\nstart ::= "3"', "123", "113"),
        ('root ::= word "x"\nword ::= [a-z]+', "axbx", "axb"),
        ('root ::= word "x" | "(" root ")"\nword ::= [a-z]+', "((axx))", "((axx)"),
        ('root ::= ( "yes" |\n "no" | ) "!"{2,3} [^a&&b]?', "!!!~", "no!!&"),
        ('root ::= "<think>" !<think>* <think>', "<think>a b<think>", "<think>a b"),
    ],
)
def test_a_grammar_takes_what_is_valid_and_nothing_else(llm, grammar, valid, invalid):
    with scripted_replies(llm, valid):
        assert llm.complete("It", grammar=grammar).text == valid
    with scripted_replies(llm, invalid):
        reply = llm.complete("It", grammar=grammar, max_tokens=20)
    assert (reply.text, reply.finish_reason) != (invalid, "stop")


def test_tokens_by_number(llm):
    assert llm.complete("It", grammar="root ::= <[65]> <[300]>{2}").tokens == [65, 300, 300]
    assert llm.complete("It", grammar="root ::= !<[65]>", logit_bias={65: 100, 66: 50}).tokens == [66]


def test_a_random_model_keeps_to_a_grammar(llm):
    assert llm.complete("It", grammar='root ::= ("yes" | "no") "!"{2}').text in ("yes!!", "no!!")
    text = llm.complete("It", grammar='root ::= "[" root "]" | [0-9]').text
    assert re.fullmatch(r"\[*[0-9]\]*", text) and text.count("[") == text.count("]")


@pytest.mark.parametrize(
    "grammar",
    ["root ::= (", "a ::= b", "root ::= " + "(" * 9000, r'root ::= "\q"', "root ::= <two words>", 'root ::= "a'],
)
def test_a_malformed_grammar_is_refused(llm, grammar):
    with pytest.raises(syclama.Error, match="the grammar cannot be used"):
        llm.complete("It", grammar=grammar)
