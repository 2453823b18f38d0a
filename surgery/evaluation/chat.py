"""Judge a chat model's replies: whether they end, whether they loop, and their KL."""

from dataclasses import dataclass, replace
from itertools import islice, takewhile
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from surgery.data.corpus import Corpus
from surgery.data.encoding import Encoder
from surgery.data.rows import Conversation, Omissions
from surgery.data.templates import render
from surgery.evaluation.spans import Group, Scored
from surgery.inference.decoding import greedy, stop_tokens
from surgery.inference.quality import mean
from surgery.results.evaluation import CHAT, LONG_REPLIES, Chat

LONGEST_REPLY, LONGEST_THOUGHT = 192, 8192
# A reply loops if most runs of this many tokens, in its second half, have come before.
LOOP_RUN, LOOP_SHARE = 4, 0.75
# Each has a short answer, so that a sound model ends its turn.
QUESTIONS = (
    "In two sentences, why does ice float?",
    "Write a Python function that returns the larger of two numbers. Give only the code.",
    "Translate into French: The library opens at nine.",
    "A box holds 6 rows of 7 eggs. How many eggs is that?",
    "Suggest three names for a bakery.",
    "Rewrite this politely: Send me the file now.",
    "Which is the largest ocean?",
    "Summarise in one line: The match was put off because of rain, and will be played on Sunday instead.",
    "Write a two-line poem about a lighthouse.",
    "Is this review positive or negative? 'The battery died within a day.'",
    "Give a JSON object with the keys city and country, for Lisbon.",
    "My locker is number 418 and my bike is green. What is my locker's number?",
    "Correct the grammar: She don't has no time.",
    "Which shell command lists hidden files?",
    "Thank a colleague for their help, in one sentence.",
    "What is the opposite of generous?",
)


LONG_REPLY, PAST_WINDOW, SCORED_LONG_REPLIES = 1000, 256, 2
OWN_START, OWN_PARTS, OWN_TOKENS = "\n\nI began this reply with the words:\n", 4, 6
ASSIGNMENTS = (
    "Write a long story about a night watchman who finds a door that was not there before.",
    "Write a detailed guide to keeping bees, from the first hive to the first harvest.",
    "Write a Python module for a bank account, with deposits, withdrawals, a history and unit tests.",
    "Write an essay on how railways changed daily life, with an introduction, four parts and a conclusion.",
    "Plan a seven-day walking holiday in detail, day by day.",
    "Explain at length how a compiler turns source code into a program, stage by stage.",
    "Write a long dialogue in which a teacher explains fractions to a doubtful pupil.",
    "Compare renting and buying a home in depth, and end with advice for three kinds of people.",
)


@dataclass(frozen=True)
class ChatProbe:
    name: str  # the kind of text that its replies are
    tokenizer: PreTrainedTokenizerBase
    questions: list[str]
    prompts: list[list[int]]  # through the template, up to the assistant's turn
    room: int  # for a reply

    @classmethod
    def short(
        cls, encoder: Encoder, corpora: list[Corpus], context: int, quick: bool = False
    ) -> "ChatProbe | None":
        """From the data's own conversations, if it starts with some."""
        count = len(QUESTIONS) // (2 if quick else 1)
        items = (item for corpus in corpora for item in islice(corpus.items(Omissions()), count))
        cut = (
            replace(item, messages=list(takewhile(lambda m: m["role"] != "assistant", item.messages)))
            for item in items
            if isinstance(item, Conversation)
        )
        asked = [each for each in cut if each.messages] or list(map(_asked, QUESTIONS))
        return cls._of(
            CHAT, encoder, asked[:count], min(LONGEST_REPLY // (2 if quick else 1), context // 4), context
        )

    @classmethod
    def long(cls, encoder: Encoder, context: int, windows: list[int]) -> "ChatProbe | None":
        """Its replies have room to outgrow every window that is shorter than the context."""
        room = max([LONG_REPLY, *(window + PAST_WINDOW for window in windows if window < context)])
        if context < 4 * LONGEST_REPLY:
            return None
        return cls._of(
            LONG_REPLIES, encoder, list(map(_asked, ASSIGNMENTS)), min(room, context - PAST_WINDOW), context
        )

    @classmethod
    def _of(
        cls, name: str, encoder: Encoder, asked: list[Conversation], room: int, context: int
    ) -> "ChatProbe | None":
        """None if no prompt leaves room."""
        prompts = (encoder.ids(render(encoder.tokenizer, each, add_generation_prompt=True)) for each in asked)
        fitting = [
            (each, ids) for each, ids in zip(asked, prompts, strict=True) if len(ids) + room <= context
        ]
        if not (fitting and room):
            return None
        questions = [each.messages[-1]["content"] for each, _ in fitting]
        return cls(name, encoder.tokenizer, questions, [prompt for _, prompt in fitting], room)

    def replies(self, model: Any, name: str) -> "Replies":
        stops = stop_tokens(model, self.tokenizer)
        return Replies(
            self, greedy(model, self.prompts, self.room, stops, f"Generating {self.name} with {name}"), stops
        )


@dataclass(frozen=True)
class Replies:
    probe: ChatProbe
    tokens: list[list[int]]
    stops: list[int]

    @property
    def outcomes(self) -> dict[str, Tensor]:
        """1 or 0 for each reply."""
        return {
            "ended": torch.tensor([float(reply[-1] in self.stops) for reply in self.tokens]),
            "looped": torch.tensor([float(loops(reply)) for reply in self.tokens]),
        }

    def with_more_room(self, context: int) -> ChatProbe | None:
        """If most were cut off in good order, as a reasoning model's are in its thoughts."""
        probe, (ended, looped) = self.probe, map(mean, self.outcomes.values())
        room = min(4 * probe.room, LONGEST_THOUGHT, context - max(map(len, probe.prompts)) - PAST_WINDOW // 4)
        return replace(probe, room=room) if ended < 1 / 4 and looped < 1 / 2 and room > probe.room else None

    def summary(self) -> Chat:
        first = str(self.probe.tokenizer.decode(self.tokens[0], skip_special_tokens=True))
        ended, looped = map(mean, self.outcomes.values())
        question = self.probe.questions[0]
        sample = (question, first) if question in QUESTIONS + ASSIGNMENTS else ("", "")  # --data is private
        return Chat(len(self.tokens), ended, looped, *sample, max(map(len, self.tokens)))

    def scored(self) -> list[Scored]:
        """Of long replies, only the longest few, and those that loop last: a loop is easy to predict."""
        turns = list(zip(self.probe.prompts, self.tokens, strict=True))
        if self.probe.name == LONG_REPLIES:
            turns = sorted(turns, key=lambda turn: (loops(turn[1]), -len(turn[1])))[:SCORED_LONG_REPLIES]
        return [self._scored(prompt, reply) for prompt, reply in turns]

    def _scored(self, prompt: list[int], reply: list[int]) -> Scored:
        """A long reply must then say how it began."""
        whole = Scored.text(self.probe.name, torch.tensor(prompt + reply), len(prompt))
        if self.probe.name != LONG_REPLIES or len(reply) < PAST_WINDOW:
            return whole
        body = reply[:-1] if reply[-1] in self.stops else reply
        asked = self.probe.tokenizer(OWN_START, add_special_tokens=False).input_ids
        tokens = prompt + body + asked + reply[: OWN_PARTS * OWN_TOKENS]
        starts = range(len(tokens) - OWN_PARTS * OWN_TOKENS, len(tokens), OWN_TOKENS)
        spans = [(Group("reading", "own start"), range(start, start + OWN_TOKENS)) for start in starts]
        return Scored(
            torch.tensor(tokens), [(whole.spans[0][0], range(len(prompt), len(prompt + body))), *spans]
        )


def _asked(question: str) -> Conversation:
    return Conversation([{"role": "user", "content": question}], lambda: "a question (see --no-chat)")


def loops(reply: list[int]) -> bool:
    runs = [tuple(reply[start : start + LOOP_RUN]) for start in range(len(reply) - LOOP_RUN + 1)]
    first = {run: place for place, run in reversed(list(enumerate(runs)))}
    repeats = [first[runs[place]] < place for place in range(len(runs) // 2, len(runs))]
    return len(repeats) > LOOP_RUN and sum(repeats) > LOOP_SHARE * len(repeats)
