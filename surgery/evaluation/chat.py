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
from surgery.inference.decoding import greedy, stop_tokens
from surgery.results.evaluation import Chat

LONGEST_REPLY = 192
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


@dataclass(frozen=True)
class ChatProbe:
    tokenizer: PreTrainedTokenizerBase
    questions: list[str]
    prompts: list[list[int]]  # through the template, up to the assistant's turn
    room: int  # for a reply

    @classmethod
    def of(cls, encoder: Encoder, corpora: list[Corpus], positions: int) -> "ChatProbe | None":
        """From the data's own conversations, if it starts with some. None if no prompt leaves room."""
        items = (item for corpus in corpora for item in islice(corpus.items(Omissions()), len(QUESTIONS)))
        cut = (
            replace(item, messages=list(takewhile(lambda m: m["role"] != "assistant", item.messages)))
            for item in items
            if isinstance(item, Conversation)
        )
        asked = [each for each in cut if each.messages][: len(QUESTIONS)]
        asked = asked or [
            Conversation([{"role": "user", "content": q}], lambda: "a question (see --no-chat)")
            for q in QUESTIONS
        ]
        room = min(LONGEST_REPLY, positions // 4)
        prompts = [
            (
                each.messages[-1]["content"],
                encoder.ids(render(encoder.tokenizer, each, add_generation_prompt=True)),
            )
            for each in asked
        ]
        fitting = [(question, prompt) for question, prompt in prompts if len(prompt) + room <= positions]
        return (
            cls(encoder.tokenizer, [q for q, _ in fitting], [p for _, p in fitting], room)
            if fitting
            else None
        )

    def run(self, model: Any) -> tuple[Chat, list[list[int]]]:
        stops = stop_tokens(model, self.tokenizer)
        replies = greedy(model, self.prompts, self.room, stops)
        ended, looped = sum(reply[-1] in stops for reply in replies), sum(map(loops, replies))
        first = str(self.tokenizer.decode(replies[0], skip_special_tokens=True))
        return Chat(
            len(replies), ended / len(replies), looped / len(replies), self.questions[0], first
        ), replies

    def sequences(self, replies: list[list[int]]) -> list[Tensor]:
        """Each reply, after its prompt's last token."""
        return [
            torch.tensor(prompt[-1:] + reply) for prompt, reply in zip(self.prompts, replies, strict=True)
        ]

    def states(self, model: Any, replies: list[list[int]]) -> list[Tensor]:
        """Over `sequences`, with the whole prompt before each."""
        states = []
        for prompt, reply in zip(self.prompts, replies, strict=True):
            output = model.base_model(torch.tensor([prompt + reply], device=model.device), use_cache=False)
            states.append(output.last_hidden_state[0, len(prompt) - 1 :].cpu())
        return states


def loops(reply: list[int]) -> bool:
    runs = [tuple(reply[start : start + LOOP_RUN]) for start in range(len(reply) - LOOP_RUN + 1)]
    repeats = [runs[place] in runs[:place] for place in range(len(runs) // 2, len(runs))]
    return len(repeats) > LOOP_RUN and sum(repeats) > LOOP_SHARE * len(repeats)
