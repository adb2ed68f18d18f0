"""Small chat templates, with one for each kind of tool-call syntax that published templates have."""

# Most templates are this one, with CALL replaced by an entry of `_CALLS`. There, `f` is the call's function.
_FRAME = """
{%- macro quoted(v) %}{% if v is string %}<|"|>{{ v }}<|"|>
{%- elif v is mapping %}{ {%- for k, x in v|dictsort %}{{ k }}:{{ quoted(x) }}{{ "," if not loop.last }}{% endfor -%} }
{%- elif v is iterable %}[{% for x in v %}{{ quoted(x) }}{{ "," if not loop.last }}{% endfor %}]
{%- else %}{{ v|tojson }}{% endif %}{% endmacro %}
{%- if tools %}<s>tools {{ tools|tojson }}</s>{% endif %}
{%- for m in messages %}<s>{{ m.role + "\\n" }}
{%- if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- for call in m.tool_calls %}{% set f = call.function %}CALL{% endfor %}</s>{% endfor %}
{%- if add_generation_prompt %}<s>{{ "assistant\\n" }}{% endif %}"""
_EACH = "{% for k, v in f.arguments.items() %}"
_CALLS = {
    "object": "<tool_call>\n{{ f|tojson }}\n</tool_call>",
    "list": '{{ "[TOOL_CALLS][" if loop.first else ", " }}{{ dict(f, id=call.id)|tojson }}{{ "]" if loop.last }}',
    "bare": '{% if loop.first %}{"name": "{{ f.name }}", "parameters": {{ f.arguments|tojson }}}{% endif %}',
    "named": "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ call.id }}[ARGS]{{ f.arguments|tojson }}",
    "numbered": "<|call|>functions.{{ f.name }}:{{ loop.index0 }}<|args|>{{ '' + f.arguments }}<|done|>",
    "xml": "<tool_call>\n<function={{ f.name }}>\n" + _EACH + "<parameter={{ k }}>\n{{ v }}\n</parameter>\n"
    "{% endfor %}</function>\n</tool_call>",
    "pairs": "<tool_call>{{ f.name }}" + _EACH + "<key>{{ k }}</key><value>{{ v if v is string else v|tojson }}</value>"
    "{% endfor %}</tool_call>",
    "typed": '{{ "<calls>" if loop.first }}<invoke name="{{ f.name }}">' + _EACH + '<arg name="{{ k }}" string='
    '"{{ (v is string)|tojson }}">{{ v if v is string else v|tojson }}</arg>{% endfor %}</invoke>'
    '{{ "</calls>" if loop.last }}',
    "quoted": "<|tool_call>call:{{ f.name }}{{ quoted(f.arguments) }}<tool_call|>",
    "python": '{{ "<|calls|>[" if loop.first else ", " }}{{ f.name }}(' + _EACH + '{{ k }}={{ "%r" % (v,) }}'
    '{{ ", " if not loop.last }}{% endfor %}){{ "]<|end|>" if loop.last }}',
}
TEMPLATES = {name: _FRAME.replace("CALL", call) for name, call in _CALLS.items()}
TEMPLATES["generic"] = "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}<s>assistant\n"
# Like gpt-oss's template, this one puts a call's name in the message's header, and keeps only the first system message.
HEADED = """
{%- if tools %}<|start|>tools {{ tools|tojson }}<|end|>{% endif %}
{%- for m in messages if m.role != "system" or m is sameas(messages[0]) %}<|start|>{{ m.role }}
{%- if m.tool_calls %} to=functions.{{ m.tool_calls[0].function.name }}<|channel|>commentary json<|message|>
{{- m.tool_calls[0].function.arguments|tojson }}</s>
{%- else %}{{ "<|channel|>final" if m.role == "assistant" }}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}
{%- if add_generation_prompt %}<|start|>assistant{% endif %}"""
# Like Qwen's template, this one allows only one system message, and drops the reasoning before the user's last message.
# If the variable `show` is set, it raises an error whose message is the rendered conversation, so a test can read that.
ONE_SYSTEM = """
{%- set ns = namespace(asked=0) %}
{%- for m in messages %}{% if m.role == "user" %}{% set ns.asked = loop.index %}{% endif %}{% endfor %}
{%- set conversation %}{% for m in messages %}
{%- if m.role == "system" and not loop.first %}{{ raise_exception("only the first message may be a system's") }}
{%- endif %}<s>{{ m.role + "\\n" }}
{%- if m.reasoning_content and (loop.index > ns.asked or keep) %}<think>{{ m.reasoning_content }}</think>{% endif %}
{{- m.content }}{% for call in m.tool_calls %}<tool_call>{{ call.function|tojson }}</tool_call>{% endfor %}</s>
{%- endfor %}
{%- if add_generation_prompt %}<s>{{ "assistant\\n" }}{{ "<think>" if enable_thinking }}{% endif %}{% endset %}
{%- if show %}{{ raise_exception(conversation) }}{% endif %}
{%- if tools %}<s>tools {{ tools|tojson }}</s>{% endif %}{{ conversation }}"""
