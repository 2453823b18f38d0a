"""How fast the default text is made, beside text that the source samples from start to end.

python benchmarks/generation.py HuggingFaceTB/SmolLM2-135M-Instruct --context 4096
"""

import os
from functools import partial
from tempfile import TemporaryDirectory
from unittest.mock import patch

import click
import records
from evaluation import seconds_of

from surgery.checkpoint.source import Source
from surgery.common.runtime import Runtime
from surgery.settings.convert import ConvertSettings
from surgery.text.fitting import FitText
from surgery.text.generated import generate_sequences
from surgery.text.sources import encoder_of
from surgery.text.spec import TextSpec


@click.command(help=__doc__)
@click.argument("model")
@click.option("--context", default=4096)
@click.option("--sampled", default="32k", help="Tokens of the sampled text. They should fill a batch.")
def main(model: str, context: int, sampled: str) -> None:
    source, runtime = Source.locate(model), Runtime.choose()
    default = ConvertSettings.build({"groups": 1, "method": "fit", "context": context})
    sample = partial(
        generate_sequences,
        source,
        encoder_of(source),
        TextSpec.for_fit(source.architecture, default.override(tokens=sampled)),
        runtime,
    )
    with TemporaryDirectory() as cache, patch.dict(os.environ, SURGERY_CACHE=cache):
        sampling, samples = seconds_of(sample, runtime)
        making, text = seconds_of(lambda: FitText(source, default, runtime).whole, runtime)
    row = {
        "Tokens": text.tokens,
        "Seconds": making,
        "Tokens a second": text.tokens / making,
        "Times the rate of sampling": text.tokens / making / (samples.numel() / sampling),
    }
    records.save([row], model)


if __name__ == "__main__":
    main()
