"""Judge a chat model's replies: whether they end, whether they loop, and their KL."""

from dataclasses import dataclass
from itertools import islice, takewhile
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedTokenizerBase

from surgery.data.corpus import Corpus
from surgery.errors import SurgeryError, first_line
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
    def of(cls, tokenizer: PreTrainedTokenizerBase, corpus: Corpus, positions: int) -> "ChatProbe | None":
        """From the corpus's own conversations, if it opens with some. None if no prompt leaves room."""
        pieces = islice(corpus.pieces(tokenizer), len(QUESTIONS))
        openings = [list(takewhile(lambda m: m["role"] != "assistant", p.messages or [])) for p in pieces]
        openings = list(filter(None, openings)) or [[{"role": "user", "content": q}] for q in QUESTIONS]
        room = min(LONGEST_REPLY, positions // 4)
        prompts = [(str(turns[-1].get("content")), _prompt(tokenizer, turns)) for turns in openings]
        fitting = [(question, prompt) for question, prompt in prompts if len(prompt) + room <= positions]
        return cls(tokenizer, [q for q, _ in fitting], [p for _, p in fitting], room) if fitting else None

    def run(self, model: Any) -> tuple[Chat, list[list[int]]]:
        """Greedy, whatever the model's own settings: a repetition penalty would hide loops."""
        stops, own = self._stops(model), model.generation_config
        width, pad = max(map(len, self.prompts)), next(iter(stops), 0)
        tokens = torch.tensor([[pad] * (width - len(prompt)) + prompt for prompt in self.prompts])
        mask = torch.arange(width) >= width - torch.tensor(list(map(len, self.prompts)))[:, None]
        model.generation_config = GenerationConfig(eos_token_id=stops or None, pad_token_id=pad)
        try:
            inputs = {"input_ids": tokens.to(model.device), "attention_mask": mask.long().to(model.device)}
            written = model.generate(**inputs, max_new_tokens=self.room, use_cache=True)[:, width:].tolist()
        finally:
            model.generation_config = own
        replies = [
            row[: next((place + 1 for place, token in enumerate(row) if token in stops), None)]
            for row in written
        ]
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

    def _stops(self, model: Any) -> list[int]:
        """Those that an engine would stop at."""
        stated = model.generation_config.eos_token_id
        stops = {*(stated if isinstance(stated, list) else [stated]), self.tokenizer.eos_token_id}
        return sorted(stops - {None})


def loops(reply: list[int]) -> bool:
    runs = [tuple(reply[start : start + LOOP_RUN]) for start in range(len(reply) - LOOP_RUN + 1)]
    repeats = [runs[place] in runs[:place] for place in range(len(runs) // 2, len(runs))]
    return len(repeats) > LOOP_RUN and sum(repeats) > LOOP_SHARE * len(repeats)


def _prompt(tokenizer: PreTrainedTokenizerBase, turns: list[dict[str, Any]]) -> list[int]:
    try:
        text = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    except Exception as error:  # a template is a program, and raises what it likes
        raise SurgeryError(f"The chat template failed ({first_line(error)}). Add --no-chat.") from error
    return tokenizer(text, add_special_tokens=False, verbose=False).input_ids
