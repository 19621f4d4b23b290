"""Short chat templates that imitate how each family's real one renders tools, and what it drops or refuses."""

_LISTED = "{% if tools %}{{ tools | tojson }}{% endif %}"
_NO_ALTERNATION = """
{%- for m in messages if m.role in ('user', 'assistant') and not m.tool_calls -%}
    {%- if (m.role == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('Roles must alternate') }}{% endif -%}
{%- endfor -%}"""
_NINE = "{% if ID | length != 9 %}{{ raise_exception('An id has 9 characters') }}{% endif %}{{ ID }}"

QWEN3 = (
    _LISTED
    + """
{%- for m in messages if m.role in ('system', 'user', 'assistant', 'tool') -%}
    <|im_start|>{{ m.role ~ '\n' }}
    {%- if m.reasoning_content %}{{ '<think>\n' ~ m.reasoning_content ~ '\n</think>\n\n' }}{% endif -%}
    {{ m.content }}
    {%- for call in m.tool_calls -%}
        {{ '\n' if m.content or not loop.first }}<tool_call>{{ '\n' -}}
        {"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}{{ '\n' }}</tool_call>
    {%- endfor -%}
    <|im_end|>
{%- endfor -%}
{%- if add_generation_prompt -%}
    <|im_start|>{{ 'assistant\n' ~ ('<think>\n\n</think>\n\n' if enable_thinking is false else '') }}
{%- endif -%}"""
)
LLAMA3 = (
    _LISTED
    + """
{%- for m in messages -%}
    <|im_start|>{{ 'ipython' if m.role == 'tool' else m.role }}:
    {%- if 'tool_calls' in m -%}
        {%- if m.tool_calls | length != 1 %}{{ raise_exception('Only one call') }}{% endif -%}
        {"name": "{{ m.tool_calls[0].function.name }}", "parameters": {{ m.tool_calls[0].function.arguments | tojson }}}
    {%- else %}{{ m.content }}{% endif -%}
    <|im_end|>
{%- endfor %}<|im_start|>assistant:"""
)
GRANITE = (
    "{% if tools %}Call with <|tool_call|> and a list.{% endif %}"
    + _LISTED
    + "{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.content }}<|im_end|>{% endfor %}<|im_start|>assistant:"
)


def _mistral(calls):
    return (
        _LISTED
        + _NO_ALTERNATION
        + """
{%- for m in messages -%}
    {%- if m.role == 'system' and not loop.first %}{{ raise_exception('The system message comes first') }}
    {%- elif m.role == 'tool' %}[TOOL_RESULTS]"""
        + _NINE.replace("ID", "m.tool_call_id")
        + "{{ m.content }}{% elif m.tool_calls %}"
        + calls.replace("ID}", _NINE.replace("ID", "call.id"))
        + "<|im_end|>{% elif m.role == 'assistant' %}{{ m.content }}<|im_end|>"
        + "{% else %}[INST]{{ m.content }}[/INST]{% endif %}{% endfor %}"
    )


MISTRAL = _mistral(
    "{% for call in m.tool_calls %}[TOOL_CALLS]{{ call.function.name }}[CALL_ID]ID}[ARGS]"
    "{{ call.function.arguments | tojson }}{% endfor %}"
)
MISTRAL_JSON = _mistral(
    '[TOOL_CALLS][{% for call in m.tool_calls %}{{ (call.function | tojson)[:-1] }}, "id": "ID}"}{% endfor %}]'
)
# Like Gemma's, it knows neither functions nor a system message.
STRICT_TURNS = (
    "{% if messages[0].role == 'system' %}{{ raise_exception('There is no such role') }}{% endif %}"
    + _NO_ALTERNATION
    + "{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.content }}<|im_end|>{% endfor %}<|im_start|>assistant:"
)
# It has Hermes's markers around a format that no known family writes.
XML_CALLS = _LISTED + "<tool_call><function=NAME></function></tool_call>{{ messages[-1].content }}"
