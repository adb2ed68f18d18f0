"""Random JSON schemas with values that fit them, and the many ways to write a value in JSON.

Each generator takes a `random.Random`, and returns a schema together with a value that fits it.
"""

import json

# These characters include all that JSON or a tool-call syntax might have to escape.
_LETTERS = "abXY019 _-/\\\"'<>&{}[],:\n\t\x01\x7féÿ中\u2028🦙"
_KEYS = ("a", "ab", "name", "name_full", "type", "x-y", "größe", "two words", "中")
# Each pattern and each format has a string that fits it.
_PATTERNS = {
    r"^[a-zé]{2,4}$": "éab",
    r"^\d{3}-\w+$": "012-a_B",
    r"b/+c": "ab//cd",
    r"^(?!\.)[^\s]+\.(py|js)$": 'a"\\é.py',
    r"^a$|^🦙+$": "🦙🦙",
}
_FORMATS = {"date": "2024-02-29", "uuid": "123e4567-E89b-12d3-a456-426614174000", "ipv6": "fe80::1", "path": "a b"}


def _text(random, least=0, most=6):
    return "".join(random.choices(_LETTERS, k=random.randint(least, most)))


def _integer(random):
    value = random.choice([0, 7, -120, 2**63 - 1, -(2**63), 1234567890123456789])
    lower = random.choice([{}, {"minimum": value - random.choice([0, 9, 10**20])}, {"exclusiveMinimum": value - 1}])
    upper = random.choice([{}, {"maximum": value + random.choice([0, 95])}, {"exclusiveMaximum": value + 0.5e19}])
    return {"type": "integer"} | lower | upper, value


def _number(random):
    value = random.choice([0.0, 0.5, -1.25, 3, 1e-07, -2.5e-09, 1e16, 123.456])
    step = max(abs(value), 1e-3) * random.choice([0.01, 3])
    lower = random.choice([{}, {"minimum": value}, {"exclusiveMinimum": value - step}])
    upper = random.choice([{}, {"maximum": value}, {"exclusiveMaximum": value + step}])
    return {"type": "number"} | lower | upper, value


def _string(random):
    text = _text(random, 1)
    pattern = random.choice(list(_PATTERNS))
    name = random.choice(list(_FORMATS))
    return random.choice(
        [
            ({"type": "string"}, _text(random)),
            ({"type": "string", "minLength": len(text), "maxLength": len(text) + random.randint(0, 2)}, text),
            ({"type": "string", "pattern": pattern}, _PATTERNS[pattern]),
            ({"type": "string", "format": name}, _FORMATS[name]),
            ({"allOf": [{"type": "string", "minLength": 1}, {"maxLength": len(text)}]}, text),
        ]
    )


def _constant(random):
    texts = list(dict.fromkeys(f"c{_text(random)}" for _ in range(random.choice([1, 3, 20]))))
    value = random.choice([*texts, 12.5, True, None, [1, "é"], {"b": 1, "a": [None]}])
    others = [text for text in texts if text != value]
    forms = [{"const": value}, {"enum": [*others, value]}, {"oneOf": [{"const": each} for each in (*others, value)]}]
    return random.choice(forms), value


def _array(random, depth, definitions):
    item, value = random_value(random, depth + 1, definitions)
    count = random.randint(0, 3)
    first, leading = random_value(random, depth + 1, definitions)
    return random.choice(
        [
            ({"type": "array", "items": item, "minItems": count // 2, "maxItems": count + 1}, [value] * count),
            ({"type": "array", "prefixItems": [first], "items": item, "maxItems": 4}, [leading, *[value] * count]),
            ({"type": "array", "items": {"enum": ["p", "q", 3]}, "uniqueItems": True}, random.sample(["p", "q", 3], 2)),
        ]
    )


def random_object(random, depth=0, definitions=None):
    """Return a schema for objects and one that fits it, whose keys are in a random order."""
    is_root = definitions is None
    definitions = {} if is_root else definitions
    keys = random.sample(_KEYS, random.randint(1, 4))
    pairs = {key: random_value(random, depth + 1, definitions) for key in keys}
    given = random.sample(keys, random.randint(len(keys) // 2, len(keys)))
    value = {key: pairs[key][1] for key in given}
    schema = {"type": "object", "properties": {key: pairs[key][0] for key in keys}}
    schema["required"] = [key for key in keys if key in given and random.random() < 0.6]
    match random.randrange(6):
        case 0:
            value = {"unnamed": [1.5]} | value
        case 1:
            schema |= {"additionalProperties": {"type": "boolean"}, "maxProperties": len(value) + 1}
            value = {"unnamed": False} | value
        case 2:
            schema |= {"patternProperties": {"^n[0-9]$": {"type": "null"}}, "additionalProperties": False}
            value |= {"n1": None}
        case 3:
            schema = {"allOf": [schema], "unevaluatedProperties": False}
        case _:
            schema["additionalProperties"] = False
    return schema | ({"$defs": definitions} if is_root else {}), value


def random_value(random, depth, definitions):
    """Return a schema and a value that fits it. What the schema refers to is added to `definitions`."""
    kinds = ["integer", "number", "string", "constant", "boolean or null"]
    if depth < 3:
        kinds += ["array", "object", "optional", "reference"]
    kind = random.choice(kinds)
    match kind:
        case "integer":
            return _integer(random)
        case "number":
            return _number(random)
        case "string":
            return _string(random)
        case "constant":
            return _constant(random)
        case "boolean or null":
            return random.choice([({"type": "boolean"}, random.random() < 0.5), ({"type": ["integer", "null"]}, None)])
        case "array":
            return _array(random, depth, definitions)
        case "object":
            return random_object(random, depth, definitions)
    schema, value = random_value(random, depth + 1, definitions)
    if kind == "optional":
        return {"anyOf": [{"type": "null"}, schema]}, value
    name = f"d{len(definitions)}"
    definitions[name] = schema
    return {"$ref": f"#/$defs/{name}"}, value


def any_json(random, value):
    """Write a value in JSON, with random white space and each character escaped in a random way."""
    if isinstance(value, str):
        return '"' + "".join(_any_escape(random, char) for char in value) + '"'
    space = random.choice(["", "", " ", "\n  ", "\r\n\t"])
    if isinstance(value, dict):
        members = [f"{any_json(random, key)}:{space}{any_json(random, item)}" for key, item in value.items()]
        return "{" + space + f",{space}".join(members) + space + "}"
    if isinstance(value, list):
        return "[" + f"{space},".join(any_json(random, item) for item in value) + space + "]"
    return json.dumps(value)


def _any_escape(random, char):
    units = char.encode("utf-16-be").hex(" ", 2).split()
    numbered = "".join("\\u" + random.choice([unit, unit.upper()]) for unit in units)
    usual = json.dumps(char, ensure_ascii=False)[1:-1]
    return random.choice([usual, usual, numbered, "\\/" if char == "/" else json.dumps(char)[1:-1]])
