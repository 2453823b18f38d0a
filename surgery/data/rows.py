"""Turn a row of any usual shape into a document, a conversation or a pair. No template and no torch."""

import json
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

from surgery.errors import SurgeryError

ROLES = {
    "human": "user",
    "gpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "observation": "tool",
    "function_response": "tool",
}
CONVERSATION_FIELDS = "messages", "conversations", "conversation"
# Whatever `normalise` may read, besides the fields that the user names.
KNOWN_FIELDS = {
    *CONVERSATION_FIELDS,
    *("system", "tools", "chat_template_kwargs", "prompt", "completion", "chosen", "source"),
    *("instruction", "input", "context", "output", "response", "history"),
    *("input_ids", "attention_mask", "labels", "completion_mask", "assistant_masks"),
}

PAIRS_NEEDED = (
    "An encoder-decoder needs --data with rows that have a `source` and a `target`, "
    "or the fields that --text-field and --target-field name."
)

Where = Callable[[], str]  # names a row's place. A call, since a line's number may have to be counted
Message = dict[str, Any]


@dataclass(frozen=True)
class Document:
    text: str
    ends: bool = True  # False for a part of running text
    ids: list[int] | None = None  # in place of `text`
    learnt: list[bool] | None = None  # which of `ids` are the assistant's

    @property
    def content(self) -> str:
        return self.text if self.ids is None else str([self.ids, self.learnt])


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]  # each has a `role`, and a `content` that is text
    where: Where
    options: dict[str, Any] = field(default_factory=dict)  # for the template, such as `tools`

    @property
    def content(self) -> str:
        return json.dumps([self.messages, self.options], ensure_ascii=False, default=str)

    def skips(self, index: int) -> bool:
        """Whether a turn is marked as not to be learnt, as OpenAI's format and axolotl mark it."""
        return any(self.messages[index].get(key) == 0 for key in ("weight", "train", "training"))


@dataclass(frozen=True)
class Pair:
    """A source and a target, or for a decoder, a prompt and its completion."""

    source: str
    target: str

    @property
    def content(self) -> str:
        return self.source + self.target


Item = Document | Conversation | Pair


@dataclass(frozen=True)
class Fields:
    text: str = "text"
    target: str | None = None  # with one, every row is a pair
    chat: bool = False  # whether the model has a chat template
    replies_only: bool = False  # --assistant-only, for which a conversation wins over `text`

    @property
    def used(self) -> set[str]:
        """In lower case."""
        named = filter(None, (self.text, self.target))
        return KNOWN_FIELDS | {
            part for name in named for part in (name.lower(), name.lower().partition(".")[0])
        }


class Omissions:
    """Counts what was in the data and did not reach the model."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.first: dict[str, str] = {}

    def add(self, what: str, where: Where, count: int = 1) -> None:
        self.counts[what] += count
        if what not in self.first:
            self.first[what] = where()

    def merge(self, other: "Omissions") -> None:
        self.counts += other.counts
        self.first = other.first | self.first

    def warnings(self) -> list[str]:
        return [
            f"{what}: {count:,}, starting with {self.first[what]}." for what, count in self.counts.items()
        ]


class JsonArguments(dict[str, Any]):
    """A tool call's arguments. Some templates encode them, and others print or join them as a string."""

    def __str__(self) -> str:
        return json.dumps(self, ensure_ascii=False)

    def __add__(self, text: str) -> str:
        return str(self) + text

    def __radd__(self, text: str) -> str:
        return text + str(self)


def normalise(row: dict[str, Any], where: Where, fields: Fields, omitted: Omissions) -> Item | None:
    """None if the row has no usable text."""
    row = {name.lower(): value for name, value in row.items()} | row  # a header may be `Prompt`
    if fields.target:
        return _pair(row, fields)
    named, reader = _field(row, fields.text), _ConversationReader(row, where, omitted)
    turns = next(filter(_is_turns, (_decoded(row.get(name)) for name in CONVERSATION_FIELDS)), None)
    if fields.text != "text":  # the user chose it, so no other field stands in
        turns = _decoded(named) if _is_turns(_decoded(named)) else None
        if turns is None and not isinstance(named, str):
            return _tokenised(row, named, where)
    turns = named if _is_turns(named) else turns
    if isinstance(named, str) and not (turns and (fields.replies_only or fields.text != "text" or not named)):
        if turns and fields.chat:
            omitted.add("Conversations that gave way to the row's `text` (see --text-field)", where)
        # Rows that are one whole line are lines of one text, as in WikiText. Others are documents.
        return Document(named, ends=bool(named) and named.find("\n") != len(named) - 1)
    if turns:
        return reader.read(turns)
    return (
        _completion(row, reader)
        or _instruction(row, reader, fields)
        or _tokenised(row, row.get("input_ids"), where)
    )


def _pair(row: dict[str, Any], fields: Fields) -> Pair | None:
    source = "source" if fields.text == "text" and "source" in row else fields.text
    options = [(source, str(fields.target))]
    if (fields.text, fields.target) == ("text", "target"):
        options.append(("prompt", "completion"))
    sides = ([_field(row, name) for name in names] for names in options)
    return next((Pair(*both) for both in sides if all(isinstance(side, str) for side in both)), None)


def _completion(row: dict[str, Any], reader: "_ConversationReader") -> Item | None:
    """TRL's prompt and completion, as text or as turns. Of a preference row, the chosen one."""
    prompt, completion = row.get("prompt"), row.get("completion", row.get("chosen"))
    asked, answered = _decoded(prompt), _decoded(completion)
    if _is_turns(answered):
        if isinstance(asked, str) and answered[0].get("role") == "assistant":
            asked = [{"role": "user", "content": asked}]
        return reader.read(
            asked + answered if _is_turns(asked) and asked != answered[: len(asked)] else answered
        )
    if not isinstance(completion, str):
        return None
    if prompt is None and "completion" in row:
        reader.omitted.add("Completions with no `prompt` were read alone", reader.where)
    if _is_turns(asked):
        return reader.read([*asked, {"role": "assistant", "content": completion}])
    return Pair(prompt or "", completion) if isinstance(prompt, str | None) else None


def _instruction(row: dict[str, Any], reader: "_ConversationReader", fields: Fields) -> Item | None:
    """Alpaca's instruction, input and output. A model with no chat template reads them as a pair."""
    instruction, answer = row.get("instruction"), row.get("output", row.get("response"))
    if not isinstance(instruction, str) or not isinstance(answer, str | int | float):
        return None
    question = "\n\n".join(str(part) for part in (instruction, row.get("input", row.get("context"))) if part)
    history = _decoded(row.get("history"))
    pairs = history if isinstance(history, list) else []
    earlier = [text for pair in pairs if isinstance(pair, list) for text in pair]
    if not fields.chat:
        return Pair(
            "".join(f"{text}\n\n" for text in (row.get("system"), *earlier, question) if text), str(answer)
        )
    texts = [*earlier, question, str(answer)]
    return reader.read(
        [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    )


def _tokenised(row: dict[str, Any], ids: Any, where: Where) -> Document | None:
    if not (isinstance(ids := _decoded(ids), list) and ids and all(type(each) is int for each in ids)):
        return None

    def mask(name: str) -> list[Any] | None:
        if (values := _decoded(row.get(name))) is not None and (
            not isinstance(values, list) or len(values) != len(ids)
        ):
            raise SurgeryError(
                f"{where()}: `{name}` must have an entry for each of the {len(ids):,} token ids."
            )
        return values

    real = mask("attention_mask") or [1] * len(ids)
    learnt = (
        mask("assistant_masks")
        or mask("completion_mask")
        or [label != -100 for label in mask("labels") or []]
    )
    return Document("", False, list(compress(ids, real)), list(map(bool, compress(learnt, real))) or None)


@dataclass(frozen=True)
class _ConversationReader:
    row: dict[str, Any]
    where: Where
    omitted: Omissions

    def read(self, turns: list[Any]) -> Conversation:
        messages = [self._message(turn) for turn in turns]
        if isinstance(system := self.row.get("system"), str) and system and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        given = _decoded(self.row.get("chat_template_kwargs"))
        options = dict(given) if isinstance(given, dict) else {}
        if tools := self._objects(self.row.get("tools"), "tools"):
            options["tools"] = tools
        return Conversation(messages, self.where, options)

    def _message(self, turn: Any) -> Message:
        if not isinstance(turn, dict) or not isinstance(role := turn.get("role", turn.get("from")), str):
            raise SurgeryError(
                f"{self.where()}: each message of a conversation needs a `role` and a `content`."
            )
        message = {
            key: value for key, value in turn.items() if key not in ("from", "value") and value is not None
        }
        content, calls = turn.get("content", turn.get("value")), message.pop("tool_calls", None)
        if role == "function_call":  # ShareGPT's
            role, content, calls = "assistant", None, content
        message["role"] = ROLES.get(role, role) if "from" in turn else role
        message["content"] = self._text(content, message)
        if calls := self._objects(calls or message.pop("function_call", None), "tool_calls"):
            message["tool_calls"] = list(map(_tool_call, calls))
        return message

    def _text(self, content: Any, message: Message) -> str:
        """Reasoning among the parts goes to the message's `reasoning_content`."""
        if content is None or isinstance(content, str):
            return content or ""
        if not isinstance(content, list) or not all(isinstance(p, dict) and "type" in p for p in content):
            return json.dumps(content, ensure_ascii=False)  # a tool's result, or a number
        texts = []
        for part in content:
            text = part.get("text", part.get(str(part["type"]), part.get("content")))
            if part["type"] in ("thinking", "reasoning") and isinstance(text, str):
                message["reasoning_content"] = message.get("reasoning_content", "") + text
            elif part["type"] in ("text", "input_text", "output_text", "refusal") and isinstance(text, str):
                texts.append(text)
            else:
                self.omitted.add("Parts of messages that are not text were left out", self.where)
        return "".join(texts)

    def _objects(self, given: Any, name: str) -> list[dict[str, Any]]:
        value = _decoded(given) or []
        objects = value if isinstance(value, list) else [value]
        if not all(isinstance(each, dict) for each in objects):
            raise SurgeryError(f"{self.where()}: `{name}` must be a list of JSON objects.")
        return objects


def _tool_call(call: dict[str, Any]) -> dict[str, Any]:
    call = call if "function" in call else {"type": "function", "function": call}
    function = _decoded(call["function"])
    if isinstance(function, dict) and isinstance(arguments := _decoded(function.get("arguments", {})), dict):
        function = function | {"arguments": JsonArguments(arguments)}
    return call | {"function": function}


def _is_turns(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and bool(first.keys() & {"role", "from", "content"})


def _decoded(value: Any) -> Any:
    """Nested JSON may arrive as a string, and so may each entry of a list."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    if isinstance(value, list) and value and isinstance(value[0], str) and value[0].lstrip().startswith("{"):
        return list(map(_decoded, value))
    return value


def _field(row: dict[str, Any], name: str) -> Any:
    """A dot reaches into an object, as in `translation.en`."""
    outer, dot, inner = name.partition(".")
    nested = _decoded(row.get(outer)) if dot and name not in row else None
    return _field(nested, inner) if isinstance(nested, dict) else row.get(name)
