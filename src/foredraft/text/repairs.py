"""Rewrites of a history, for templates that would refuse it, drop part of it, or leave the model no turn.

Each rewrite in `REPAIRS` comes with a probe: a small history with the shape that it changes. It is applied only if the
template loses less of that probe with it than without it, so a history that the template can render reaches it as it
is.
"""

import hashlib
import re
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any, NamedTuple

from foredraft.text.chat_format import ChatFormat
from foredraft.text.messages import MARK, Message
from foredraft.text.probes import ANSWER, CALL, DEVELOPER, NEEDLE, REASONING, REMARK, RESULT, SYSTEM, USER, call
from foredraft.text.reply_formats import RESULT_TAGS

History = list[Message]
Rewrite = Callable[[History, ChatFormat], History]

_NO_QUESTION = {"role": "user", "content": ""}
_NO_ANSWER = f"noanswer{MARK[::-1]}"  # `finished` takes this turn out of the prompt again.
_CARRIED = f"remark{MARK[::-1]}"  # Two of these enclose a remark, in hexadecimal, at the start of a function's name.
_ID_LENGTH = 9  # Mistral's templates demand this.


class Repair(NamedTuple):
    rewrite: Rewrite
    probe: History
    misleads: Callable[[ChatFormat, History], bool] = lambda chat_format, probe: False
    """Whether the template keeps the probe's text, but in a form that its model has never seen."""
    is_taught: bool = False
    """True if the rewrite gives the form that the system message teaches, where the tools are listed as text."""


def finished(prompt: str, chat_format: ChatFormat) -> str:
    """Replace what the repairs have put into a history only to get it through the template."""
    if _NO_ANSWER in prompt:
        turn = chat_format.probes.turn_opener + _NO_ANSWER + chat_format.eos_token
        prompt = prompt.replace(turn if chat_format.probes.turn_closer == chat_format.eos_token else _NO_ANSWER, "")
    if _CARRIED in prompt:
        carried = rf"(?s)({re.escape(chat_format.tool_format.opener)}.{{0,16}}?){_CARRIED}([0-9a-f]*){_CARRIED}"
        prompt = re.sub(carried, lambda found: bytes.fromhex(found[2]).decode() + found[1], prompt)
    return prompt.replace(_NO_ANSWER, "")


def _each(change: Callable[[Message, ChatFormat], Message], role: str, *, calling: bool = False) -> Rewrite:
    """Rewrite each message of one role, or only those with calls."""
    return lambda history, chat_format: [
        change(each, chat_format) if each["role"] == role and ("tool_calls" in each or not calling) else each
        for each in history
    ]


def _each_call(change: Callable[[Message, ChatFormat], Message]) -> Rewrite:
    return _each(change, "assistant", calling=True)


def _without(message: Message, *keys: str) -> Message:
    return {key: value for key, value in message.items() if key not in keys}


def _joined(run: History) -> Message:
    """Make one message of several. It has the role and the other fields of the last."""
    keys = [key for key in ("content", "reasoning_content") if any(key in each for each in run)]
    return run[-1] | {key: "\n\n".join(filter(None, (each.get(key) for each in run))) for key in keys}


def _is_answer(message: Message) -> bool:
    return message["role"] == "assistant" and "tool_calls" not in message


def _after_last(history: History, test: Callable[[Message], bool]) -> int:
    return max((index + 1 for index, each in enumerate(history) if test(each)), default=0)


def _start(history: History) -> int:
    """The number of system messages before the first of any other role."""
    others = (index for index, each in enumerate(history) if each["role"] not in ("system", "developer"))
    return next(others, len(history))


def _exchanges(history: History) -> Iterator[tuple[Message, History]]:
    """Yield each message with the results that directly follow its calls."""
    index = 0
    while index < len(history):
        end = index + 1
        while "tool_calls" in history[index] and end < len(history) and history[end]["role"] == "tool":
            end += 1
        yield history[index], history[index + 1 : end]
        index = end


def _copies(role: str) -> Callable[[ChatFormat, History], bool]:
    return lambda chat_format, probe: chat_format.probes.copies_role(role, probe)


# System messages


def _developer_as_system(messages: slice) -> Rewrite:
    def rewrite(history: History, _: ChatFormat) -> History:
        result = list(history)
        result[messages] = [
            each | {"role": "system"} if each["role"] == "developer" else each for each in result[messages]
        ]
        return result

    return rewrite


def _one_system_message(history: History, _: ChatFormat) -> History:
    start = _start(history)
    return [_joined(history[:start]), *history[start:]] if start > 1 else history


def _system_as_user(history: History) -> History:
    """Join each system message, as the user's, to the user's messages beside it."""
    result: History = []
    for _, group in groupby(history, lambda each: each["role"] in ("system", "user")):
        run = list(group)
        result += [_joined(run) | {"role": "user"}] if any(each["role"] == "system" for each in run) else run
    return result


def _later_system_as_user(history: History, _: ChatFormat) -> History:
    start = _start(history)
    return history[:start] + _system_as_user(history[start:])


def _system_in_last_question(history: History, _: ChatFormat) -> History:
    """Mistral Nemo's template writes the system message there, but only if nothing follows."""
    end = _after_last(history, lambda each: each["role"] == "user")
    if history[0]["role"] != "system" or end == len(history):
        return history
    if not end:
        return _system_as_user(history)
    return [*history[1 : end - 1], _joined([history[0], history[end - 1]]), *history[end:]]


# Calls


def _arguments_as_object(*kinds: type) -> Rewrite:
    """Make arguments of these types, such as the text of a call that was cut off, the one member of an object."""

    def wrapped(each: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(given := each["function"]["arguments"], kinds):
            return each
        arguments = {} if given in (None, []) else {"arguments": given}
        return each | {"function": each["function"] | {"arguments": arguments}}

    return _each_call(lambda message, _: message | {"tool_calls": list(map(wrapped, message["tool_calls"]))})


def _one_call_each(history: History, _: ChatFormat) -> History:
    """Give each call a message, followed by its result. Results whose ids match no call go by their order."""
    result = []
    for message, results in _exchanges(history):
        if len(calls := message.get("tool_calls", ())) < 2:
            result += [message, *results]
            continue
        places = {str(each.get("id")): place for place, each in enumerate(calls)}
        answers: list[History] = [[] for _ in calls]
        for order, answer in enumerate(results):
            place = places.get(str(answer.get("tool_call_id"))) if len(places) == len(calls) else None
            answers[min(order, len(calls) - 1) if place is None else place].append(answer)
        for place, each in enumerate(calls):
            result += [({"role": "assistant", "content": ""} if place else message) | {"tool_calls": [each]}]
            result += answers[place]
    return result


def _remarks_apart(history: History, _: object = None) -> History:
    """Give the text beside calls a message before them. Under Muse Glimmer's template that message ends no turn."""
    result = []
    for each in history:
        if "tool_calls" in each and each["content"].strip():
            result.append(_without(each, "tool_calls") | {"end_turn": False})
            result.append(_without(each, "reasoning_content") | {"content": ""})
        else:
            result.append(each)
    return result


def _old_remarks_apart(history: History, _: ChatFormat) -> History:
    """gpt-oss's template takes a remark for reasoning, and so drops it once an answer follows."""
    end = _after_last(history, _is_answer)
    return _remarks_apart(history[:end]) + history[end:]


def _remark_in_reasoning(message: Message, _: ChatFormat) -> Message:
    if not (message["content"] and message.get("reasoning_content")):
        return message
    return message | {"content": "", "reasoning_content": f"{message['reasoning_content']}\n\n{message['content']}"}


def _reasoning_in_content(history: History, chat_format: ChatFormat) -> History:
    """Keep the reasoning that led to the calls of the current turn. Most templates drop that of earlier turns."""
    start, result = _after_last(history, lambda each: each["role"] == "user" or _is_answer(each)), list(history)
    for index, each in enumerate(history[start:], start):
        if "tool_calls" in each and each.get("reasoning_content") and (tags := chat_format.tags):
            content = tags.opener + each["reasoning_content"] + tags.closer + each["content"]
            result[index] = _without(each, "reasoning_content") | {"content": content}
    return result


def _remark_carried_by_call(message: Message, chat_format: ChatFormat) -> Message:
    """Mistral's models write a remark and then a call in one turn, but its older templates write only the call."""
    if not (message["content"].strip() and chat_format.tool_format.opener):
        return message
    first, *rest = message["tool_calls"]
    name = f"{_CARRIED}{message['content'].encode().hex()}{_CARRIED}{first['function']['name']}"
    return message | {"content": "", "tool_calls": [first | {"function": first["function"] | {"name": name}}, *rest]}


def _calls_in_content(message: Message, chat_format: ChatFormat) -> Message:
    functions = [each["function"] for each in message["tool_calls"]]
    calls = chat_format.tool_format.write([(each["name"], each["arguments"]) for each in functions])
    return _without(message, "tool_calls") | {"content": "\n".join(filter(None, (message["content"], calls)))}


def _short_ids(history: History, _: ChatFormat) -> History:
    def short(call_id: object) -> str:
        fits = isinstance(call_id, str) and len(call_id) == _ID_LENGTH and call_id.isalnum()
        return (
            str(call_id) if fits else hashlib.sha256(ascii(call_id).replace(MARK, "").encode()).hexdigest()[:_ID_LENGTH]
        )

    def shortened(message: Message) -> Message:
        if "tool_calls" in message:
            return message | {"tool_calls": [each | {"id": short(each.get("id"))} for each in message["tool_calls"]]}
        return message | {"tool_call_id": short(message.get("tool_call_id"))} if message["role"] == "tool" else message

    return list(map(shortened, history))


# Results


def _tagged(result: Message, _: object = None) -> Message:
    if result["content"].startswith(RESULT_TAGS.opener):
        return result
    return result | {"content": f"{RESULT_TAGS.opener}\n{result['content']}\n{RESULT_TAGS.closer}"}


def _as_user(results: History) -> Message:
    return {"role": "user", "content": "\n".join(_tagged(each)["content"] for each in results)}


def _results_as_user(history: History, _: ChatFormat) -> History:
    runs = groupby(history, lambda each: each["role"] == "tool")
    return [each for is_result, run in runs for each in ([_as_user(list(run))] if is_result else run)]


def _orphans_as_user(*, after_call: bool) -> Rewrite:
    """For results that do not directly follow calls. `after_call` chooses those with a call since the last answer."""

    def rewrite(history: History, _: ChatFormat) -> History:
        result, has_called = [], False
        for message, results in _exchanges(history):
            has_called = "tool_calls" in message if message["role"] == "assistant" else has_called
            is_chosen = message["role"] == "tool" and has_called == after_call
            result += [_as_user([message]) if is_chosen else message, *results]
        return result

    return rewrite


def _named_results(history: History, _: ChatFormat) -> History:
    """Gemma 4's template fails on a result that has neither a name nor the id of a call just before it."""
    named: History = []
    for message, results in _exchanges(history):
        ids = [each.get("id") for each in message.get("tool_calls", ())]
        named += [
            message,
            *(each if each.get("tool_call_id") in ids else {"name": "unknown"} | each for each in results),
        ]
    return named


def _results_in_calling_message(history: History, _: ChatFormat) -> History:
    """Gemma 4's first templates read results from `tool_responses`, and write the answer to them in the same turn."""
    result: History = []
    for message, results in _exchanges(history):
        if results:
            functions = [each["function"]["name"] for each in message["tool_calls"]]
            names = {str(each.get("id")): name for each, name in zip(message["tool_calls"], functions, strict=True)}
            responses = [
                {"name": names.get(str(each.get("tool_call_id")), functions[0]), "response": each["content"]}
                for each in results
            ]
            result.append(message | {"tool_responses": responses})
        elif _is_answer(message) and result and "tool_responses" in result[-1] and not result[-1]["content"]:
            result[-1] = result[-1] | {"content": message["content"]}
        else:
            result.append(_as_user([message]) if message["role"] == "tool" else message)
    return result


def _passes_for_user(chat_format: ChatFormat, probe: History) -> bool:
    prompt = chat_format.probes.render(*probe)
    return bool(prompt) and prompt == chat_format.probes.render(*probe[:-1], probe[-1] | {"role": "user"})


def _knows_no_results(chat_format: ChatFormat, probe: History) -> bool:
    """LFM2's and Granite's templates copy the role too, but they render tools, so their models know it."""
    return not (chat_format.renders_tools or chat_format.shown_format) and chat_format.probes.copies_role("tool", probe)


# The order of turns


def _with_empty_results(history: History, _: ChatFormat) -> History:
    calls = history[-1].get("tool_calls", ())
    return history + [{"role": "tool", "tool_call_id": each.get("id", ""), "content": ""} for each in calls]


def _with_last_question(history: History, _: ChatFormat) -> History:
    return [*history, _NO_QUESTION] if _is_answer(history[-1]) else history


def _with_only_question(history: History, _: ChatFormat) -> History:
    return [*history, _NO_QUESTION] if _start(history) == len(history) else history


def _with_question_after_system(history: History, _: ChatFormat) -> History:
    return [*history, _NO_QUESTION] if history[-1]["role"] == "system" and _start(history) < len(history) else history


def _without_empty_answers(history: History, _: ChatFormat) -> History:
    return [each for each in history[:-1] if each["content"] or not _is_answer(each)] + history[-1:]


def _with_first_question(lacks: Callable[[History], bool]) -> Rewrite:
    """Start with an empty question if `lacks` holds of the messages after the system's."""

    def rewrite(history: History, _: ChatFormat) -> History:
        start = _start(history)
        return [*history[:start], _NO_QUESTION, *history[start:]] if lacks(history[start:]) else history

    return rewrite


def _has_no_question(history: History) -> bool:
    """Qwen's templates take a user's message in result tags for a result."""
    texts = (each["content"].strip() for each in history if each["role"] == "user")
    return bool(history) and all(
        text.startswith(RESULT_TAGS.opener) and text.endswith(RESULT_TAGS.closer) for text in texts
    )


def _unasked(first_role: str) -> Callable[[History], bool]:
    return lambda history: _has_no_question(history) and history[0]["role"] == first_role


def _reasons_about_no_question(history: History) -> bool:
    current = history[_after_last(history, _is_answer) :]
    return _has_no_question(history) and any(each.get("reasoning_content") for each in current)


def _runs_joined(test: Callable[[Message], bool]) -> Rewrite:
    return lambda history, _: [
        each for is_joined, run in groupby(history, test) for each in ([_joined(list(run))] if is_joined else run)
    ]


def _alternating(history: History, _: ChatFormat) -> History:
    """Add the turns that Mistral's templates miss when they count questions and answers, and pass over calls.

    Two questions or two answers with nothing between them are better joined.
    """
    result: History = []
    is_asked = False
    for each in history:
        if each["role"] == "user" or _is_answer(each):
            is_repeated = (each["role"] == "user") == is_asked
            if is_repeated and not (result and result[-1]["role"] == each["role"] and "tool_calls" not in result[-1]):
                result.append({"role": "assistant", "content": _NO_ANSWER} if is_asked else _NO_QUESTION)
            is_asked = each["role"] == "user"
        result.append(each)
    return result


def _called_with(arguments: object) -> History:
    return [USER, CALL | {"tool_calls": [call(arguments)]}, RESULT]


_EXCHANGE = [USER, CALL, RESULT]
_TWO_CALLS = CALL | {"tool_calls": [*CALL["tool_calls"], call({"place": NEEDLE}, "call00002")]}
_LONG_ID = "call_0123456789"

REPAIRS = (
    Repair(_developer_as_system(slice(1)), [DEVELOPER, USER], _copies("developer")),
    Repair(_developer_as_system(slice(1, None)), [USER, ANSWER, DEVELOPER, USER], _copies("developer")),
    Repair(_one_system_message, [SYSTEM, SYSTEM, USER]),
    Repair(_later_system_as_user, [SYSTEM, USER, ANSWER, SYSTEM, USER]),
    Repair(_with_empty_results, [USER, CALL]),
    Repair(_with_last_question, [USER, ANSWER]),
    Repair(_with_question_after_system, [USER, ANSWER, SYSTEM]),
    Repair(_with_only_question, [SYSTEM]),
    Repair(_arguments_as_object(str), _called_with(NEEDLE)),
    Repair(_arguments_as_object(list, int, float), _called_with([NEEDLE])),
    Repair(_arguments_as_object(type(None)), _called_with(None)),
    Repair(_one_call_each, [USER, _TWO_CALLS, RESULT, RESULT | {"tool_call_id": "call00002"}]),
    Repair(_orphans_as_user(after_call=False), [USER, ANSWER, RESULT]),
    Repair(_orphans_as_user(after_call=True), [USER, CALL, USER, RESULT]),
    Repair(_remarks_apart, [USER, REMARK, RESULT]),
    Repair(_old_remarks_apart, [USER, REMARK, RESULT, ANSWER, USER]),
    Repair(_each_call(_remark_in_reasoning), [USER, REMARK | REASONING, RESULT]),
    Repair(_reasoning_in_content, [USER, CALL | REASONING, RESULT]),
    Repair(_results_as_user, _EXCHANGE, _knows_no_results, is_taught=True),
    Repair(_each(_tagged, "tool"), _EXCHANGE, _passes_for_user),
    Repair(_each(lambda message, _: message | {"role": "tool_response"}, "tool"), _EXCHANGE),  # Granite 3.0
    Repair(_named_results, [*_EXCHANGE, RESULT | {"tool_call_id": "call00002"}]),
    Repair(_results_in_calling_message, _EXCHANGE, _copies("tool")),
    Repair(_each_call(_remark_carried_by_call), [USER, REMARK, USER]),
    Repair(_each_call(_calls_in_content), [USER, CALL, USER], is_taught=True),
    Repair(_without_empty_answers, [USER, ANSWER | {"content": ""}, USER]),
    Repair(_with_first_question(_has_no_question), [SYSTEM, CALL, RESULT]),
    Repair(_with_first_question(_reasons_about_no_question), [CALL | REASONING, RESULT]),
    Repair(_with_first_question(lambda rest: bool(rest) and "tool_calls" in rest[0]), [CALL, RESULT, USER]),
    Repair(_with_first_question(lambda rest: bool(rest) and _is_answer(rest[0])), [ANSWER, USER]),
    Repair(_with_first_question(_unasked("assistant")), [CALL, RESULT]),  # Mistral Nemo lists the tools in a question.
    Repair(_with_first_question(_unasked("tool")), [RESULT]),
    Repair(lambda history, _: _system_as_user(history), [SYSTEM, USER]),
    Repair(_runs_joined(lambda each: each["role"] == "user"), [USER, USER]),
    Repair(_runs_joined(_is_answer), [USER, ANSWER, ANSWER, USER]),
    Repair(_system_in_last_question, [SYSTEM, *_EXCHANGE]),
    Repair(_alternating, [*_EXCHANGE, USER]),
    Repair(_short_ids, [USER, CALL | {"tool_calls": [call({}, _LONG_ID)]}, RESULT | {"tool_call_id": _LONG_ID}]),
)
"""In the order in which they are applied. Each is judged together with those after it, so the later are preferred."""
ENDINGS = (_with_empty_results, _with_last_question, _with_question_after_system, _with_only_question)
"""These give the model a new turn, which not every prompt is to have."""
