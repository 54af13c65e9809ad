"""The conversations on which two chat templates are tried."""

from collections.abc import Mapping
from typing import Any

_SYSTEM = {"role": "system", "content": "Be brief."}
_QUESTION = {"role": "user", "content": "Which river is longest?"}
_ANSWER = {"role": "assistant", "content": "Probably the Nile."}
_FOLLOW_UP = {"role": "user", "content": "And which is widest?"}
_PARAMETERS = {"type": "object", "properties": {"name": {"type": "string", "description": "Its name"}}}
_FUNCTION = {"name": "length", "description": "A river's length", "parameters": _PARAMETERS | {"required": ["name"]}}
_CALL = {"id": "call00001", "type": "function", "function": {"name": "length", "arguments": {"name": "Nile"}}}
_CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "name": "length", "tool_call_id": "call00001", "content": "6650 km"}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_TURNS = [_QUESTION, _ANSWER, _FOLLOW_UP]


def _in_parts(message: Mapping[str, str], *more: Mapping[str, str]) -> dict[str, Any]:
    return {**message, "content": [*more, {"type": "text", "text": message["content"]}]}


_FORMS: Mapping[str, Mapping[str, Any]] = {
    "one question": {"messages": [_QUESTION]},
    "a question after a system message": {"messages": [_SYSTEM, _QUESTION]},
    "a chat of several turns": {"messages": _TURNS},
    "a chat that ends with the answer": {"messages": [_SYSTEM, *_TURNS, _ANSWER]},
    "a long chat": {"messages": [_SYSTEM, *[_QUESTION, _ANSWER] * 20, _FOLLOW_UP | {"content": "Go on. " * 700}]},
    "messages with blanks around them": {
        "messages": [m | {"content": f" \n{m['content']} É\n"} for m in [_SYSTEM, *_TURNS]]
    },
    "messages in parts": {"messages": list(map(_in_parts, _TURNS))},
    "a question on an image": {"messages": [_in_parts(_QUESTION, {"type": "image"})]},
    "a question with tools": {"messages": [_QUESTION], "tools": _TOOLS},
    "a call of a tool": {"messages": [_SYSTEM, _QUESTION, _CALLING, _RESULT, _ANSWER, _FOLLOW_UP], "tools": _TOOLS},
    "a question with documents": {"messages": [_QUESTION], "documents": [{"title": "Nile", "text": "It is long."}]},
    "a chat with thinking on": {
        "messages": _TURNS,
        "enable_thinking": True,
        "thinking": True,
        "reasoning_effort": "high",
    },
    "a chat with thinking off": {"messages": _TURNS, "enable_thinking": False, "thinking": False},
    "an answer with reasoning": {"messages": [_QUESTION, _ANSWER | {"reasoning_content": "Hm.", "thinking": "Hm."}]},
    "an answer with its thoughts": {
        "messages": [_QUESTION, _ANSWER | {"content": "<think>Hm.</think>Nile."}, _FOLLOW_UP]
    },
}


def cases(roles: Mapping[str, str]) -> list[tuple[str, dict[str, Any]]]:
    """What each is called, and the variables to render it with."""
    return [
        (name + ending, {**roles, "tools": None, "documents": None, **form, "add_generation_prompt": prompts})
        for name, form in _FORMS.items()
        for prompts, ending in ((True, ""), (False, ", without the prompt to answer"))
    ]
