"""One call of a function as each family writes it, and the check that it makes the whole way round."""

import json

from serving import HELLO

PARAMETERS = {
    "type": "object",
    "properties": {"unit": {"type": "string"}, "city": {"type": "string"}},
    "required": ["city"],
}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Looks out.", "parameters": PARAMETERS}}]
ARGUMENTS = '{"city": "Z\\u00fcrich <code>", "unit": "m\\/s"}'
CALL = '{"name": "weather", "arguments": ' + ARGUMENTS + "}"
HERMES = f"<tool_call>\n{CALL}\n</tool_call>"
_XML = (
    "<tool_call>\n<function=weather>\n<parameter=city>\nZürich <code>\n</parameter>\n"
    "<parameter=unit>\nm/s\n</parameter>\n</function>\n</tool_call>"
)

# For each format: the call, and an answer that says "It rains."
REPLIES = {
    "hermes": (HERMES, "It rains."),
    "qwen3": (f"<think>\nHm.\n</think>\n\n{HERMES}", "It rains."),
    "qwen3.5": (f"Hm.\n</think>\n\n{_XML}", "Hm.\n</think>\n\nIt rains."),
    "qwen-xml": (_XML, "It rains."),
    "llama3": ('<|python_tag|>{"type": "function", ' + CALL[1:].replace("arguments", "parameters"), "It rains."),
    "granite": (f"<|tool_call|>[{CALL}]", "It rains."),
    "mistral": (f"[TOOL_CALLS]weather[CALL_ID]abcdefghi[ARGS]{ARGUMENTS}", "It rains."),
    "ministral": (f"[THINK]Hm.[/THINK][TOOL_CALLS]weather[ARGS]{ARGUMENTS}", "It rains."),
    "mistral-json": (f'[TOOL_CALLS][{CALL[:-1]}, "id": "abcdefghi"}}]', "It rains."),
    "gemma4": ('<|tool_call>call:weather{city:<|"|>Zürich <code><|"|>,unit:<|"|>m/s<|"|>}<tool_call|>', "It rains."),
    "lfm": ('<|tool_call_start|>[weather(city="Zürich <code>", unit="m/s")]<|tool_call_end|>', "It rains."),
    "harmony": (
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{ARGUMENTS}",
        "<|channel|>final<|message|>It rains.",
    ),
}


def assert_round_trip(server, script, replies):
    """The call is the model's own, and reaches the next prompt with its result."""
    script.say(*replies)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "developer", "content": "Be kind."}, *HELLO]
    [choice] = server.chat(messages, tools=TOOLS, temperature=0).choices
    [call] = choice.message.tool_calls
    assert (call.function.name, choice.finish_reason) == ("weather", "tool_calls")
    is_json = ARGUMENTS in replies[0]
    assert (
        call.function.arguments == ARGUMENTS
        if is_json
        else json.loads(call.function.arguments) == json.loads(ARGUMENTS)
    )

    messages += [choice.message.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": "Rain"}]
    assert server.chat(messages, tools=TOOLS, temperature=0).choices[0].message.content == "It rains."
    first, second = script.prompts
    assert all(text in first for text in ("Be brief.", "Be kind.", "weather", "Looks out.", "Hello"))
    history = second.partition("Hello")[2]
    written = json.dumps(json.loads(ARGUMENTS), ensure_ascii=False) if is_json else "Zürich <code>"
    assert history.index(written) < history.index("Rain")
