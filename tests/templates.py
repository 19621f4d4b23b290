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

_NEEDS_OBJECT = "{% if call.function.arguments is not mapping %}{{ raise_exception('Give an object') }}{% endif %}"
_LAST_QUESTION = """
{%- set last = namespace(question=-1) -%}
{%- for m in messages %}{% if m.role == 'user' %}{% set last.question = loop.index0 %}{% endif %}{% endfor -%}"""

# Qwen3.5's, with Qwen3.8's levels of effort.
QWEN3_5 = (
    _LISTED
    + _LAST_QUESTION
    + """
{%- if last.question < 0 %}{{ raise_exception('Nothing is asked') }}{% endif -%}
{%- if enable_thinking is not false -%}
    {%- set effort = reasoning_effort or 'xhigh' -%}
    {%- if effort not in ('low', 'medium', 'xhigh') %}{{ raise_exception('No such effort') }}{% endif -%}
    {{ 'Effort: ' ~ effort if effort != 'medium' }}
{%- endif -%}
{%- for m in messages -%}
    {%- if m.role == 'developer' or m.role == 'system' and not loop.first %}{{ raise_exception('No') }}{% endif -%}
    <|im_start|>{{ m.role ~ '\n' }}
    {{ '<think>' ~ m.reasoning_content ~ '</think>' if m.role == 'assistant' and loop.index0 > last.question }}
    {{ m.content.split('</think>')[-1] if m.role == 'assistant' else m.content }}
    {%- for call in m.tool_calls %}<tool_call><function={{ call.function.name }}>
        {%- for key, text in call.function.arguments | items %}<parameter={{ key }}>{{ text }}</parameter>{% endfor -%}
        </function></tool_call>
    {%- endfor -%}
    <|im_end|>
{%- endfor -%}
{%- if add_generation_prompt -%}
    <|im_start|>{{ 'assistant\n<think>\n' ~ ('</think>' if enable_thinking is false else '') }}
{%- endif -%}"""
)
# It leaves calls to the content, and shows that its model reasons only by cutting an old reply.
LFM2 = """
{%- if tools %}List of tools: {{ tools | tojson }}{% endif -%}
{%- for m in messages -%}
    {%- set is_old = m.role == 'assistant' and 'user' in messages[loop.index:] | map(attribute='role') -%}
    <|im_start|>{{ m.role ~ '\n' ~ (m.content.split('</think>')[-1] if is_old else m.content) }}<|im_end|>
{%- endfor -%}
{{ '<|im_start|>assistant\n' if add_generation_prompt }}"""


def _gemma4(results):
    """Calls, their results and then the content share the model's turn, which stays open only if that is empty."""
    return (
        "{{ '<|think|>' if enable_thinking }}"
        + _LISTED
        + _LAST_QUESTION
        + """
{%- set turn = namespace(open=false, answered=false) -%}
{%- for m in messages -%}
    {%- set results = namespace(texts=[], ended=not m.tool_calls) -%}"""
        + results
        + """
        {%- if turn.open and m.role != 'assistant' %}{{ '<turn|>\n' }}{% endif -%}
        {{ '<|turn>' ~ m.role.replace('assistant', 'model') ~ '\n' if not turn.open or m.role != 'assistant' }}
        {{ '<|channel>thought' ~ m.thinking ~ '<channel|>' if m.thinking and loop.index0 > last.question }}
        {%- for call in m.tool_calls %}"""
        + _NEEDS_OBJECT
        + """<|tool_call>call:{{ call.function.name ~ call.function.arguments }}<tool_call|>{% endfor -%}
        {%- for text in results.texts %}<|tool_response>{{ text }}<tool_response|>{% endfor -%}
        {{ m.content.split('<channel|>')[-1] if m.role == 'assistant' else m.content }}
        {%- set turn.answered = m.tool_calls -%}
        {%- set turn.open = m.tool_calls and not (m.content and results.texts) -%}
        {{ '<turn|>\n' if not turn.open else '<|tool_response>' if not results.texts }}
    {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt and not turn.answered -%}
    {{ '<|turn>model\n' ~ ('' if enable_thinking else '<|channel>thought\n<channel|>') }}
{%- elif add_generation_prompt and enable_thinking %}{{ '<|channel>thought\n' }}{% endif -%}"""
    )


GEMMA4 = _gemma4(
    """
    {%- for next in messages[loop.index:] -%}
        {%- set results.ended = results.ended or next.role != 'tool' -%}
        {%- set results.texts = results.texts + ([] if results.ended else [next.content]) -%}
    {%- endfor -%}
    {%- if m.role != 'tool' -%}"""
)
# The first one knows no role for results.
FIRST_GEMMA4 = _gemma4("{% set results.texts = m.tool_responses | map(attribute='response') | list %}{% if true -%}")
GPT_OSS = """
<|start|>system<|message|>Reasoning: {{ reasoning_effort or 'medium' }}
{%- for tool in tools or () -%}
    {{ '// ' + tool.function.description + tool.function.name }}
    {%- for name, schema in ((tool.function.parameters or {}).properties or {}).items() -%}
        {{ name }}{{ '// ' + schema.description if schema.description }}
        {{- 'default: ' + schema.default if schema.default is defined and (schema.enum or schema.oneOf) }}
    {%- endfor -%}
{%- endfor -%}
{%- set last = namespace(name=none) -%}
{{ messages[0].content if messages[0].role in ('system', 'developer') }}<|end|>
{%- for m in messages -%}
    {%- if m.role == 'assistant' and '<|channel|>final' in m.content ~ m.thinking %}{{ raise_exception('No tags') }}
    {%- elif m.tool_calls -%}
        {%- if m.content and m.thinking %}{{ raise_exception('Give one of the two') }}{% endif -%}
        {%- set later = messages[loop.index:] | selectattr('role', '==', 'assistant') -%}
        {%- if (m.content or m.thinking) and not later | rejectattr('tool_calls') | list -%}
            <|start|>assistant<|channel|>analysis<|message|>{{ m.content or m.thinking }}<|end|>
        {%- endif -%}
        {%- set last.name = m.tool_calls[0].function.name -%}
        <|start|>assistant to={{ last.name }}<|message|>{{ m.tool_calls[0].function.arguments | tojson }}<|call|>
    {%- elif m.role == 'tool' -%}
        <|start|>{{ last.name or raise_exception('Nothing was called') }}<|message|>{{ m.content }}<|end|>
    {%- elif m.role in ('user', 'assistant') -%}
        {%- set last.name = last.name if m.role == 'user' else none -%}
        <|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>
    {%- endif -%}
{%- endfor -%}
{{ '<|start|>assistant' if add_generation_prompt }}"""
MUSE_GLIMMER = (
    "Strength: {{ reasoning_strength or 'high' }}"
    + _LISTED
    + """
{%- for m in messages if m.role != 'developer' -%}
    {%- if m.reasoning_content %}<|start|>assistant to=self<|message|>{{ m.reasoning_content }}<|eom|>{% endif -%}
    {%- for call in m.tool_calls %}"""
    + _NEEDS_OBJECT
    + """<|start|>assistant<|message|><atem:invoke name="{{ call.function.name }}">{{ call.function.arguments }}<|eot|>
    {%- else %}<|start|>{{ m.role }}<|message|>{{ m.content }}{{ '<|eom|>' if m.end_turn is false else '<|eot|>' }}
    {%- endfor -%}
{%- endfor -%}
{{ '<|start|>assistant' if add_generation_prompt }}"""
)
# It writes the tools and the system message at the last question, and the latter only if nothing follows.
MISTRAL_NEMO = (
    _NO_ALTERNATION
    + _LAST_QUESTION
    + """
{%- for m in messages -%}
    {%- if m.role == 'user' -%}
        {{ tools | tojson if tools and loop.index0 == last.question }}[INST]
        {{- messages[0].content if loop.last and messages[0].role == 'system' }}{{ m.content }}[/INST]
    {%- elif m.tool_calls %}[TOOL_CALLS]{{ m.tool_calls | map(attribute='function') | list | tojson }}{{ eos_token }}
    {%- elif m.role == 'assistant' %}{{ m.content or raise_exception('Say something') }}{{ eos_token }}
    {%- elif m.role == 'tool' %}[TOOL_RESULTS]"""
    + _NINE.replace("ID", "m.tool_call_id")
    + """{{ m.content }}[/TOOL_RESULTS]
    {%- elif m.role != 'system' or not loop.first %}{{ raise_exception('Not here') }}{% endif -%}
{%- endfor -%}"""
)
