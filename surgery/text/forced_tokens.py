"""Prompts and forced tokens for generating calibration text."""

from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import cycle

import torch
from torch import Tensor

from surgery.checkpoint.source import Source
from surgery.common.progress import say
from surgery.data.encoding import Encoder
from surgery.data.rows import Conversation
from surgery.data.templates import TURN, render
from surgery.errors import SurgeryError, first_line

# One in this many of a chat model's samples is a plain document, since its prompts quote those too.
PLAIN_EVERY = 4
LONGEST_QUESTION, LONGEST_OPENING = 40, 64
SHORT_SYSTEM = "You are a helpful assistant."
ARTICLE_EVERY = 3
# Unprompted, a model writes mostly English prose, so one sample in this many starts as another genre.
GENRE_EVERY = 3
GENRE_PREFIXES = (
    "import os\nimport sys\n\n\nclass Reader:\n    def",
    "| Name | Year | Total |\n|---|---|---|\n|",
    "function render(items) {\n    for (const item of items) {\n        if (",
    "## Usage\n\n1. Run `",
    '{\n  "id": 1,\n  "owner": {\n    "name": "',
    "Theorem 1. Let $f(x) =",
    "    def update(self, key, value):\n        if key in self.",
    "Die Stadt liegt am Rand der",
    "#include <stdio.h>\n\nint main(int argc, char **argv) {\n    int",
    "Question: A shop sells 12 pens for $3. How",
    '<div class="row">\n  <ul>\n    <li><a href="',
    "Parameters\n----------\npath : str\n    The",
    "La historia de la ciudad",
    "$ ls -l /var/log\ntotal",
    "这个问题的答案是",
    "SELECT name, COUNT(*) AS total\nFROM",
)


def is_article(sequence: int) -> bool:
    """Whether that sequence of the default text is plain prose, even from a chat model."""
    return sequence % ARTICLE_EVERY == ARTICLE_EVERY - 1


@dataclass(frozen=True)
class ForcedTokens:
    """Without a chat template, it has no turns."""

    vocabulary: int  # a padded embedding has rows past it
    starters: Tensor
    genre_prefixes: list[list[int]]
    turn_ends: set[int]
    before_first_question: list[int]
    before_answer: list[int]
    before_question: list[int]
    prompts: list[list[int]] = field(default_factory=list)  # a third of the samples start with one
    article_leads: list[list[int]] = field(default_factory=list)  # without them, there are no articles

    @classmethod
    def read(cls, source: Source, encoder: Encoder) -> "ForcedTokens":
        tokenizer, vocabulary = encoder.tokenizer, encoder.vocabulary
        added = set(tokenizer.added_tokens_decoder)
        starters = torch.tensor([token for token in range(vocabulary) if token not in added])
        leads = [f"\n{lead}" for lead in GENRE_PREFIXES]
        genre_prefixes = tokenizer(leads, add_special_tokens=False).input_ids
        if not tokenizer.chat_template:
            return cls(vocabulary, starters, genre_prefixes, set(), [], [], [])
        try:
            first, answer, question = _joints(encoder, [])
            if len(first) > LONGEST_OPENING:  # a default system prompt would fill every sample
                with suppress(SurgeryError):
                    first, answer, question = _joints(encoder, [{"role": "system", "content": SHORT_SYSTEM}])
        except Exception as error:  # a template is a program, and raises what it likes
            raise SurgeryError(
                f"The chat template of {source.name} cannot render a conversation ({first_line(error)}). "
                "Give --data."
            ) from error
        if len(first) > 2 * LONGEST_OPENING:
            say(
                f"Warning: the chat template's opening takes {len(first)} tokens of each sample. Give --data."
            )
        turn_ends = {
            tokenizer.eos_token_id,
            *source.stop_tokens(),
            *added.intersection(answer[:1] + question[:1]),
        }
        return cls(vocabulary, starters, genre_prefixes, turn_ends, first, answer, question)

    def samples(self, count: int, generator: torch.Generator, pieces: int = 1) -> list["Sample"]:
        """Each run of `pieces` will make a sequence.

        A sample starts from a random token: from BOS alone, a model writes much the same thing every time.
        """
        starters = self.starters[torch.randint(len(self.starters), (count,), generator=generator)]
        genre_prefixes, prompts, samples = cycle(self.genre_prefixes), cycle(self.prompts), []
        leads = cycle(self.article_leads)
        for index, starter in enumerate(starters.tolist()):
            if self.article_leads and is_article(index // pieces):
                samples.append(Sample(self, [starter, *(next(leads) if index % 2 else [])], False))
                continue
            if self.prompts and self.before_answer and index % 3 == 1:
                samples.append(Sample(self, next(prompts) + self.before_answer, True, asking=False))
                continue
            prefix = [starter] if index % GENRE_EVERY else [starter, *next(genre_prefixes)]
            samples.append(Sample(self, prefix, bool(self.before_answer and index % PLAIN_EVERY)))
        return samples


def _joints(encoder: Encoder, system: list[dict[str, str]]) -> list[list[int]]:
    """What precedes the first question, an answer, and a later question.

    An answer opens as the model would be prompted. A past turn may lack the start of a thought.
    """

    def parts(*roles: str, **more: bool) -> list[str]:
        turns = Conversation(
            [*system, *({"role": role, "content": TURN} for role in roles)], lambda: "a sample"
        )
        return render(encoder.tokenizer, turns, date_string="01 Jan 2025", **more).split(TURN)

    (first, past, question, _), (_, prompted) = (
        parts("user", "assistant", "user"),
        parts("user", add_generation_prompt=True),
    )
    # Some templates ignore the request for a prompt.
    answer = past if past.startswith(prompted) and prompted == parts("user")[1] else prompted
    return [encoder.ids(text) for text in (first, answer, question)]


class Sample:
    """In a conversation the model writes the user's turns too, as in Magpie (Xu et al., 2024)."""

    def __init__(
        self, tokens: ForcedTokens, prefix: list[int], conversation: bool, asking: bool = True
    ) -> None:
        self._tokens, self.conversation = tokens, conversation
        self._forced = deque(tokens.before_first_question + prefix if conversation else prefix)
        self._asking, self._turn_length = asking, 0
        self.templated: list[bool] = []  # for each token so far, whether it is a conversation's framing

    def next_token(self, sampled: int) -> int:
        if self.conversation and not self._forced:
            self._turn_length += 1
            if sampled in self._tokens.turn_ends or (self._asking and self._turn_length > LONGEST_QUESTION):
                self._forced += self._tokens.before_answer if self._asking else self._tokens.before_question
                self._asking, self._turn_length = not self._asking, 0
        self.templated.append(self.conversation and bool(self._forced))
        return self._forced.popleft() if self._forced else sampled
