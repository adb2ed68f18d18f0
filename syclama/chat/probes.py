"""Made-up tools and messages with which a chat template is probed.

Every value starts with "zz" or is an unusual number, so it cannot be confused with the template's own text. Finding
these values in the rendered prompt shows what the template writes around each of them.
"""

from typing import Any

from syclama.chat.message import Message

QUESTION = "zzasked"
ANSWER = "zzsaid"
REASONING = "zzthought"
TOOL_NAMES = ("zzfirst", "zzsecond")
TOOL_DESCRIPTION = "zzdescribed"
CALL_IDS = ("zzid11111", "zzid22222")
KEYS = ("zzka", "zzkb")
STRING_VALUES = ("zzva", "zzvb")
NUMBER_VALUES = (700123, 700456)

SCHEMA = {
    "type": "object",
    "properties": {
        "zzka": {"type": "string", "description": "it"},
        "zzkb": {"type": "string", "description": "it"},
        "zzkc": {"type": "array", "description": "it", "items": {"type": "string"}},
        "zzkd": {"type": "boolean", "description": "it"},
        "zzke": {"type": "object", "description": "it", "additionalProperties": {"type": "number"}},
    },
    "required": [],
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": TOOL_DESCRIPTION, "parameters": SCHEMA}}
    for name in TOOL_NAMES
]
# These are hard to parse back: quotes and a line break, a string that looks like a number, and nested values.
HARD_ARGUMENTS = {"zzka": 'say "é",\n twice', "zzkb": "12", "zzkc": ["a", "b"], "zzkd": True, "zzke": {"n": 1.5}}


def call_message(*arguments_of_calls: Any) -> Message:
    """Return an assistant's message that calls the first tool, and the second too if there are arguments for it."""
    calls = [
        {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        for call_id, name, arguments in zip(CALL_IDS, TOOL_NAMES, arguments_of_calls, strict=False)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}
