"""Render a conversation with the model's chat template, and find what the template drops."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import lru_cache
from typing import Any

from transformers import PreTrainedTokenizerBase

from surgery.data.rows import Conversation, Omissions
from surgery.errors import SurgeryError, first_line

# Some templates print today's date, which would change a run's tokens from one day to the next.
FIXED_DATE = datetime(2025, 1, 1)
TURN = "@turn@"  # stands for what a turn says
REASONING_FIELDS = "reasoning_content", "reasoning", "thinking"


def render(tokenizer: PreTrainedTokenizerBase, conversation: Conversation, **more: Any) -> str:
    if not tokenizer.chat_template:
        raise SurgeryError(
            f"{conversation.where()} is a conversation, but the model has no chat template. Use text."
        )
    options = conversation.options | more | {"tokenize": False}
    try:
        options["chat_template"] = _with_fixed_date(tokenizer.get_chat_template(tools=options.get("tools")))
        wants_parts = _wants_parts(tokenizer, options["chat_template"])
        messages = list(map(_in_parts, conversation.messages)) if wants_parts else conversation.messages
        return str(tokenizer.apply_chat_template(messages, **options))
    except Exception as error:  # a template is a program, and can raise anything
        roles = ", ".join(message["role"] for message in conversation.messages[:8])
        raise SurgeryError(
            f"The model's chat template fails on {conversation.where()}: {first_line(error)}\n"
            f"Its turns are {roles}. Change the conversation to suit the template."
        ) from error


def _in_parts(message: dict[str, Any]) -> dict[str, Any]:
    return message | {"content": [{"type": "text", "text": message["content"]}]}


@lru_cache(8)
def _wants_parts(tokenizer: PreTrainedTokenizerBase, template: str) -> bool:
    """Whether it shows a turn only if its content is a list of typed parts, as a processor's may."""

    def shows(message: dict[str, Any]) -> bool:
        with suppress(Exception):
            return TURN in tokenizer.apply_chat_template([message], chat_template=template, tokenize=False)
        return False

    message = {"role": "user", "content": TURN}
    return not shows(message) and shows(_in_parts(message))


def _with_fixed_date(template: str) -> str:
    """transformers gives a template only plain data, so no argument can replace `strftime_now`."""
    call = r"""strftime_now\(\s*(['"])(.*?)\1\s*\)"""
    return re.sub(call, lambda found: json.dumps(FIXED_DATE.strftime(found[2])), template)


def count_dropped(
    tokenizer: PreTrainedTokenizerBase, conversation: Conversation, text: str, omitted: Omissions
) -> None:
    """`text` is the rendered conversation."""

    def missing(part: Any) -> bool:
        part = part.strip() if isinstance(part, str) else ""
        encoded = (json.dumps(part, ensure_ascii=escaped)[1:-1] for escaped in (False, True))
        return part not in text and not any(each in text for each in encoded)

    def same_without(changed: Conversation) -> bool:
        with suppress(SurgeryError):
            return render(tokenizer, changed) == text
        return False

    for message in conversation.messages:
        thought, _, said = message["content"].rpartition("</think>")
        if missing(said):
            omitted.add("Turns that the chat template drops or rewrites", conversation.where)
        if any(map(missing, (thought.rpartition("<think>")[2], *map(message.get, REASONING_FIELDS)))):
            omitted.add("Turns whose reasoning the chat template drops", conversation.where)
    if "tools" in conversation.options and same_without(
        replace(conversation, options=conversation.options | {"tools": None})
    ):
        omitted.add("Conversations whose tools the chat template drops", conversation.where)
    if any("tool_calls" in message for message in conversation.messages):
        bare = [
            {key: value for key, value in each.items() if key != "tool_calls"}
            for each in conversation.messages
        ]
        if same_without(replace(conversation, messages=bare)):
            omitted.add("Conversations whose tool calls the chat template drops", conversation.where)
