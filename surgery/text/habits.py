"""Give a document habits of its own, which a model can learn only from the document.

Real documents have them: a way to punctuate, and names that recur. Some heads pick them up from all that
came before, and a summary made of weights cannot. Well-known text in one style would hide those heads.
"""

import random
import re
from collections import Counter
from collections.abc import Callable

from surgery.data.encoding import Encoder

Rule = tuple[str, str | Callable[[re.Match[str]], str]]

# A document may take one rule of each row.
RULES: tuple[tuple[Rule, ...], ...] = (
    ((r"(?<=\w)([,.;:?!])(?=\s)", r" \1"), (r"(?<=\w), ", ","), (r"(?<=\w), ", " - ")),
    ((r'["“”]', "''"), (r'["“]([^"”]*)["”]', r"« \1 »"), (r"\(([^)]*)\)", r"[ \1 ]")),
    ((r"\. (?=[A-Z])", ".  "), (r"\. (?=[A-Z])", ".\n"), (r"\. (?=[A-Z])", ". / ")),
    ((r"\band\b", "&"), (r"\bwith\b", "w/"), (r"ing\b", "in'")),
    ((r"(?<=\w)-(?=\w)", "_"), (r"(?<=\w)-(?=\w)", " ~ "), (r"['\u2019]", "`")),
    ((r"[A-Z]", lambda found: found[0].lower()), (r"\b[a-z](?=\w{8})", lambda found: found[0].upper())),
)
RULE_CHANCE, RENAMED_SHARE = 0.5, 0.1  # of a row, and of the long words that recur


class Habits:
    def __init__(self, encoder: Encoder, document: list[int], draw: random.Random) -> None:
        self._encoder = encoder
        counts = Counter(re.findall(r"\b[A-Za-z]{6,}\b", encoder.tokenizer.decode(document)))
        words = [word for word, count in counts.items() if count > 1]
        renamed = draw.sample(words, int(RENAMED_SHARE * len(words)))
        names = {word: (draw.choice(words)[:3] + draw.choice(words)[-4:]).title() for word in renamed}
        self._rules: list[Rule] = [(r"\w+", lambda found: names.get(found[0], found[0]))]
        self._rules += [draw.choice(row) for row in RULES if draw.random() < RULE_CHANCE]

    def applied(self, tokens: list[int]) -> list[int]:
        text = str(self._encoder.tokenizer.decode(tokens))
        for pattern, replacement in self._rules:
            text = re.sub(pattern, replacement, text)
        return self._encoder.ids(text)
