"""A grammar never changes or forbids a valid answer, and an invalid one is never reported as fitting."""

import functools
import json
import random
import re

import jsonschema
import pytest

import gguf_io
import syclama
from tests.support.models import edited_copy
from tests.support.schemas import any_json, random_object
from tests.support.scripted import SOURCES, call_in, scripted_replies

TAGGED = ("xml", "pairs", "typed")


@pytest.fixture(scope="module")
def llm_with(tiny, tmp_path_factory):
    """Return a function from the name of a call syntax to a random model that has it."""

    @functools.cache
    def make(syntax):
        (path := tmp_path_factory.mktemp("template") / "template").write_text(SOURCES[syntax])
        return syclama.LLM(tiny.model, chat_template_file=path, max_tokens=1200, seed=0)

    return make


def tool(schema, name="act", **more):
    return {"type": "function", "function": {"name": name, "parameters": schema, **more}}


def of_one(schema, **more):
    return {"type": "object", "properties": {"it": schema}, "required": ["it"], **more}


def arguments_of(llm, schema, *replies, **more):
    with scripted_replies(llm, *replies):
        (call,) = llm.chat("Go", tools=[tool(schema, **more)]).tool_calls
    return call.arguments


def answer_of(llm, schema, *replies):
    with scripted_replies(llm, *replies):
        return llm.complete("It", schema=schema).text


def same(first, second):
    """Python's == would take 1 for True."""
    return json.dumps(first, sort_keys=True) == json.dumps(second, sort_keys=True)


@pytest.mark.parametrize("syntax", [*SOURCES, None])
def test_valid_values_come_back_equal_with_any_key_order_and_any_escapes(llm_with, syntax, pytestconfig):
    llm = llm_with(syntax or "object")
    for seed in range(300 if pytestconfig.getoption("exhaustive") else 12):
        source = random.Random(f"{syntax} {seed}")
        schema, value = random_object(source)
        jsonschema.validate(value, schema)
        dumps = functools.partial(any_json, source)
        if syntax is None:
            text = dumps(value)
            assert answer_of(llm, schema, text) == text, schema
            continue
        text = call_in(syntax, "act", value, dumps, source.choice([repr, ascii, dumps]))
        assert same(arguments_of(llm, schema, text, strict=seed % 2 == 0), value), (seed, schema, text)


@pytest.mark.parametrize("syntax", [*SOURCES, None])
def test_what_a_random_model_finishes_under_a_grammar_is_valid(llm_with, syntax, pytestconfig):
    llm = llm_with(syntax or "object")
    n_tries = 200 if pytestconfig.getoption("exhaustive") else 10
    # Free text ends sooner if the tokens that can end it are likelier.
    endings = {token: 4 for text in ('"', "'", "}", "]", ")", "<") for token in llm.model.tokenize(text, bos=False)}
    n_finished = 0
    for seed in range(n_tries):
        schema, _ = random_object(random.Random(f"sampled {syntax} {seed}"))
        options = {"seed": seed, "top_k": 0, "top_p": 1, "min_p": 0, "max_tokens": 400, "logit_bias": endings}
        if syntax is None:
            reply = llm.complete("It", schema=schema, **options)
        else:
            reply = llm.chat("Go", tools=[tool(schema)], tool_choice="required", **options)
        if reply.finish_reason != "length":
            jsonschema.validate(json.loads(reply.text) if syntax is None else reply.tool_calls[0].arguments, schema)
            n_finished += 1
    assert n_finished, "no answer was finished, so none was checked"


@pytest.mark.parametrize("rules", [{"type": "string"}, {"enum": ["Montréal"]}, {"pattern": "^M[a-zé]+$"}])
def test_an_escaped_letter_stays_that_letter(llm_with, rules):
    value = {"it": "Montréal"}
    assert json.loads(answer_of(llm_with("object"), of_one(rules), json.dumps(value))) == value
    assert arguments_of(llm_with("object"), of_one(rules), call_in("object", "act", value)) == value


@pytest.mark.parametrize("syntax", SOURCES)
def test_values_that_grammars_used_to_change(llm_with, syntax):
    numbered = {f"k{n}": {"type": "integer"} for n in range(70)}
    for rules, value in (
        ({"properties": {"a": {}, "b": {}}, "required": ["a", "b"], "additionalProperties": False}, {"b": 1, "a": 2}),
        ({"properties": numbered, "required": list(numbered)}, dict.fromkeys(reversed(numbered), 1)),
        ({"oneOf": [{"const": f"option {n}"} for n in range(17)]}, "option 16"),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, 2**63 - 1),
        ({"const": 1234567890123456789}, 1234567890123456789),
        ({"type": ["number", "null"], "multipleOf": 0.01, "maximum": 1}, 0.07),
        ({"type": "integer", "multipleOf": 7}, -91),
        ({"type": "string", "pattern": r"^\p{Lu}\p{Ll}+$"}, "Édouard"),
        ({"type": "string"}, "a </tool_call> </parameter> </value> </arg> b"),
        ({"type": "STRING", "nullable": True}, None),
        ({"type": "array", "items": [{"type": "integer"}, {"$ref": "#/properties/it/items/0"}]}, [1, 2]),
        ({"anyOf": [{"$ref": "#"}, {"type": "null"}]}, {"it": {"it": None}}),
    ):
        arguments = {"it": value, "then": 1}
        schema = {"type": "object", "properties": {"it": rules, "then": {"type": "integer"}}, "required": ["it"]}
        assert same(arguments_of(llm_with(syntax), schema, call_in(syntax, "act", arguments), strict=True), arguments)


@pytest.mark.parametrize("syntax", TAGGED)
def test_a_tagged_value_is_read_as_its_schema_says(llm_with, syntax):
    unit = {"anyOf": [{"const": "celsius", "type": "string"}, {"type": "null"}]}
    text_or_list = {"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "integer"}}]}
    for rules, text, value in (
        (unit, '"celsius"', "celsius"),
        (unit, "celsius", "celsius"),
        (unit, "null", None),
        ({"type": "string"}, '"quoted"', '"quoted"'),
        (text_or_list, '["a"]', '["a"]'),
    ):
        assert arguments_of(llm_with(syntax), of_one(rules), call_in(syntax, "act", {"it": text})) == {"it": value}


@pytest.mark.parametrize("syntax", SOURCES)
def test_a_call_that_the_model_chose_is_steered_to_its_schema(llm_with, syntax):
    properties = {"text": {"type": "string"}, "n": {"type": "integer", "maximum": 2**63 - 1}, "code": {"enum": ["7"]}}
    schema = {"type": "object", "properties": properties, "required": ["n"], "additionalProperties": False}
    for wrong, right in (
        ({}, {"n": 5}),
        ({"text": "a"}, {"text": "a", "n": 5}),
        ({"n": 2**63}, {"n": 2**63 - 1}),
        ({"n": 1, "code": "8"}, {"n": 1, "code": "7"}),
        ({"n": 1, "other": "7"}, {"n": 1, "code": "7"}),
    ):
        assert arguments_of(llm_with(syntax), schema, *(call_in(syntax, "act", a) for a in (wrong, right))) == right


@pytest.mark.parametrize("space", ["", "\n"])
def test_a_closing_mark_of_one_token_does_not_skip_a_required_argument(tiny, tmp_path, space):
    """In GLM's syntax that token ends the tool's name and the whole call at once."""
    tokens = gguf_io.read(tiny.path).metadata["tokenizer.ggml.tokens"]
    tokens = ["</tool_call>" if token == "<think>" else token for token in tokens]
    metadata = {"tokenizer.ggml.tokens": tokens}
    metadata["tokenizer.chat_template"] = SOURCES["pairs"].replace("<key>", f"{space}<key>")
    edited_copy(tiny.path, tmp_path / "glm.gguf", metadata)
    llm = syclama.LLM(tmp_path / "glm.gguf", max_tokens=100, seed=0)
    replies = [call_in("pairs", "act", arguments).replace("<key>", f"{space}<key>") for arguments in ({}, {"it": 5})]
    assert "it" in arguments_of(llm, of_one({"const": 5}), *replies)


def test_a_call_with_only_a_name_gets_its_required_argument(llm_with):
    replies = '<tool_call>\n{"name": "act"}\n</tool_call>', call_in("object", "act", {"it": 5})
    assert arguments_of(llm_with("object"), of_one({"type": "integer"}), *replies) == {"it": 5}
    assert arguments_of(llm_with("object"), {"type": "object"}, *replies) == {}


ONLY_A = {"type": "object", "properties": {"a": {}}}
ONE_OF_TWO = {"oneOf": [{"required": ["a"]}, {"required": ["b"]}], "type": "object"}


@pytest.mark.parametrize(
    ("rules", "wrong", "right"),
    [
        (ONE_OF_TWO | {"propertyNames": {"maxLength": 1}}, {"a": 1, "b": 2}, {"a": 1, "c": 2}),
        ({"allOf": [ONLY_A], "unevaluatedProperties": False}, {"a": 1, "b": 2}, {"a": 1}),
        ({"type": "object", "maxProperties": 1}, {"a": 1, "b": 2}, {"a": 1}),
        (ONLY_A | {"minProperties": 2, "maxProperties": 2}, {"a": 1}, {"a": 1, "b": 2}),
        (ONLY_A | {"maxProperties": 2}, {"c": 3, "b": 2, "a": 1}, {"c": 3, "b": 2}),
        ({"type": "object", "dependentRequired": {"a": ["b"]}, "properties": {"a": {}}}, {"a": 1}, {"a": 1, "b": 2}),
        ({"type": "object", "propertyNames": {"pattern": "^a"}}, {"b": 1}, {"a": 1}),
        ({"type": "array", "items": {"enum": [1, 2]}, "uniqueItems": True}, [1, 1], [1, 2]),
        ({"allOf": [{"type": "string", "minLength": 2}, {"pattern": "^[a-z]+$"}]}, "a", "ab"),
        ({"type": "string", "format": "date"}, "2023-02-29", "2023-02-28"),
        ({"type": "number", "exclusiveMinimum": 0}, -1, 0.5),
        ({"enum": [1, 2], "not": {"const": 1}}, 1, 2),
    ],
)
def test_an_answer_is_steered_to_fit(llm_with, rules, wrong, right):
    assert json.loads(answer_of(llm_with("object"), rules, json.dumps(wrong), json.dumps(right))) == right
    replies = [call_in("xml", "act", {"it": value}) for value in (wrong, right)]
    assert arguments_of(llm_with("xml"), of_one(rules), *replies) == {"it": right}


@pytest.mark.parametrize(
    ("rules", "wrong", "keyword"),
    [
        ({"type": "array", "uniqueItems": True}, [1, 1], "uniqueItems"),
        ({"anyOf": [{"type": "null"}, {"type": "array", "contains": {"const": 2}}]}, [1], "contains"),
        ({"type": "integer", "oneOf": [{"maximum": 5}, {"minimum": 0}]}, 1, "oneOf"),
        ({"type": "integer", "not": {"minimum": 0}}, 1, "not"),
        ({"type": "string", "pattern": r"^(.)\1$"}, "ab", "pattern"),
    ],
)
def test_what_no_grammar_holds_ends_in_an_error_that_names_the_keyword(llm_with, rules, wrong, keyword):
    llm = llm_with("pairs")
    call = call_in("pairs", "act", {"it": wrong})
    refusal = functools.partial(pytest.raises, syclama.Error, match=f"does not fit its schema's .*{keyword}")
    with refusal():
        answer_of(llm, rules, json.dumps(wrong))
    with refusal(), scripted_replies(llm, json.dumps(wrong)):
        list(llm.chat("Go", schema=rules, stream=True))
    with refusal():
        arguments_of(llm, of_one(rules), call, strict=True)
    with refusal(), scripted_replies(llm, call.removeprefix("<tool_call>act")):
        llm.chat("Go", tools=[tool(of_one(rules))], tool_choice="required")
    # Nothing was promised of this call, and an agent would rather tell its model what was wrong.
    assert arguments_of(llm, of_one(rules), call) == {"it": wrong}


def test_an_answer_that_is_cut_short_is_no_success(llm_with):
    llm = llm_with("object")
    with scripted_replies(llm, '{"it": "a.b"}'):
        assert llm.complete("It", schema={"type": "object"}, max_tokens=3).finish_reason == "length"
        with pytest.raises(syclama.Error, match="ended before it was valid JSON"):
            llm.complete("It", schema={"type": "object"}, stop=".")


def test_a_model_is_not_pushed_into_what_the_schema_merely_tolerates(llm_with):
    schema = {"type": "object", "properties": {"city": {"enum": ["Paris"]}}, "required": ["city"]}
    for seed in range(5):
        text = llm_with("object").complete("It", schema=schema, seed=seed).text
        assert "".join(text.split()) == '{"city":"Paris"}'


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        ({"type": "cube"}, "type: 'cube' is not one of"),
        ({"$ref": "http://127.0.0.1:9/schema"}, "names nothing inside the schema"),
        ({"type": "string", "pattern": "("}, "pattern: missing )"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "no value fits it"),
    ],
)
def test_a_schema_that_cannot_be_kept_is_refused_only_where_it_was_promised(llm_with, schema, reason):
    llm = llm_with("object")
    with pytest.raises(syclama.Error, match=re.escape(reason)):
        llm.complete("It", schema=schema)
    assert arguments_of(llm, {"properties": {"it": schema}}, call_in("object", "act", {})) == {}


def test_a_long_tuple_does_not_overflow_the_stack(llm_with):
    schema = {"type": "array", "prefixItems": [{"type": "integer"}] * 5000, "minItems": 2}
    assert answer_of(llm_with("object"), schema, "[1]", '[1, "a"]', "[1, 2]") == "[1, 2]"


def test_a_check_that_would_take_for_ever_is_an_error(llm_with):
    doubling = {f"d{n}": {"not": {"not": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2}}} for n in range(20)}
    for schema, text in (
        ({"type": "string", "pattern": r"^(a|aa)+\1$"}, f'"{"a" * 90}b"'),
        ({"$ref": "#/$defs/d0", "$defs": doubling | {"d20": {}}}, "true"),
    ):
        with pytest.raises(syclama.Error, match="takes too long"):
            answer_of(llm_with("object"), schema, text)


@pytest.mark.parametrize("syntax", SOURCES)
def test_with_tools_and_a_schema_the_answer_is_a_call_or_fits(llm_with, syntax):
    llm = llm_with(syntax)
    start = "<|channel|>final<|message|>" if syntax == "headed" else ""
    options = {"tools": [tool(of_one({"type": "integer"}))], "schema": {"type": "object", "required": ["nap"]}}
    with scripted_replies(llm, call_in(syntax, "act", {"it": 1})):
        assert llm.chat("Go", **options).tool_calls == [syclama.ToolCall("act", {"it": 1})]
    answer = json.dumps({"nap": call_in(syntax, "act", {"it": 1})})
    with scripted_replies(llm, f"{start}No need.", start + answer):
        assert llm.chat("Go", **options).text == answer


def test_a_call_whose_object_goes_wrong_after_its_arguments_is_read_once(llm_with):
    assert arguments_of(llm_with("object"), {}, '<tool_call>\n{"name": "act", "arguments": {"it": 1} so\n') == {"it": 1}


@pytest.mark.parametrize("syntax", SOURCES)
def test_a_damaged_call_is_read_to_its_end_and_at_most_once(llm_with, syntax):
    llm = llm_with(syntax)
    source = random.Random(syntax)
    call = call_in(syntax, "act", {"it": [1]})
    for at in source.sample(range(len(call)), 8):
        with scripted_replies(llm, call[:at] + source.choice(["", "x", "\n", "}", '"']) + call[at + 1 :] + " so"):
            assert len(llm.chat("Go", tools=[tool({})], max_tokens=100).tool_calls) <= 1


def test_only_the_allowed_tools_are_called(llm_with):
    llm = llm_with("xml")
    tools = [tool({"type": "object"}, name) for name in ("first", "second", "third")]
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": tools[1:]}}
    with scripted_replies(llm, call_in("xml", "first", {}), call_in("xml", "third", {})):
        assert llm.chat("Go", tools=tools, tool_choice=allowed).tool_calls == [syclama.ToolCall("third", {})]


PATCH = 'start: "*** Begin" LF line+ "*** End" LF?\nline: "+" /(.+)/ LF\n%import common.LF'


@pytest.mark.parametrize("syntax", SOURCES)
def test_a_custom_tools_text_keeps_to_its_grammar(llm_with, syntax):
    llm = llm_with(syntax)
    schema = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
    right = '*** Begin\n+say("é🦙\\n") < 1\n+b\n*** End\n'
    grammar = {"syntax": "lark", "definition": PATCH}
    for wrong in (right, right.replace("+b", "-b"), right.removesuffix("*** End\n")):
        replies = [call_in(syntax, "act", {"input": text}) for text in (wrong, right)]
        assert arguments_of(llm, schema, *replies, input_grammar=grammar) == {"input": right}
    grammar = {"syntax": "regex", "definition": '[0-9]{2}"\n'}
    with scripted_replies(llm, call_in(syntax, "act", {"input": "1x"})):
        reply = llm.chat("Go", tools=[tool(schema, input_grammar=grammar)], parallel_tool_calls=False)
    assert re.fullmatch('1[0-9]"\n', reply.tool_calls[0].arguments["input"])
