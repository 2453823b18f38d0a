"""Write the table in families.md from the family rows: python docs/families.py"""

import re
from pathlib import Path

from surgery.modeling.families import FAMILIES

PAGE = Path(__file__).with_suffix(".md")


def table() -> str:
    lines = [
        "| Family | `model_type` | `mean`, `first`, `random` | `fit` | Linear layers | MLA |",
        "|---|---|---|---|---|---|",
    ]
    for family in FAMILIES.values():
        grouped = "stock" if family.native_groups else "bundled"
        latent = "no" if family.head_norms and not family.head_norms.switch else "bundled"
        calibrated = ("no",) * 3 if family.encoder_decoder else (grouped, "bundled", latent)
        lines.append(f"| {' | '.join([family.title, f'`{family.model_type}`', grouped, *calibrated])} |")
    return "\n".join(lines) + "\n"


def page() -> str:
    return re.sub(r"\| Family \|.*\n(\|.*\n)*", table(), PAGE.read_text(encoding="utf-8"), count=1)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
