"""llama.cpp's own figures for some models at Q8_0: cache, state, perplexity and decode speed.

LLAMA_CPP=llama.cpp python benchmarks/llama_cpp_figures.py SOURCE CONVERTED... --score wiki.test.raw
"""

import json
import re
import subprocess
import tempfile
from pathlib import Path

import click
import records

import surgery
from surgery.exporting.gguf import TOKENISER, LlamaCpp


def run(program: str, *arguments: object) -> subprocess.CompletedProcess[str]:
    path = LlamaCpp.find(None, "F32").programs[TOKENISER].with_name(program)
    return subprocess.run([path, *map(str, arguments)], capture_output=True, text=True, check=True)


@click.command(help=__doc__)
@click.argument("models", nargs=-1, required=True)
@click.option("--score", required=True)
@click.option("--context", default=2048, help="Of the cache, of each scored sequence, and before decoding.")
@click.option("--windows", default=2)
@click.option("--threads", default=1)
def main(models: tuple[str, ...], score: str, context: int, windows: int, threads: int) -> None:
    rows = []
    for model in models:
        with tempfile.TemporaryDirectory(dir=".") as scratch:
            gguf = surgery.export(model, gguf=True, quant="Q8_0", output=Path(scratch, "gguf")).gguf
            common = "-m", gguf, "-t", threads
            shape = "-c", context, "-b", context, "--chunks", windows
            scored = run("llama-perplexity", *common, "-f", score, *shape, "-v")
            log = scored.stdout + scored.stderr
            held = dict(re.findall(r"(llama_kv_cache|llama_memory_recurrent): size = +([\d.]+ MiB)", log))
            timed = run("llama-bench", *common, "-p", 0, "-n", 32, "-d", context, "-r", 5, "-o", "json")
            (speed,) = json.loads(timed.stdout)
        perplexity = re.findall(r"Final estimate: PPL = ([\d.]+)", log)[0]
        rows.append(
            {"Model": model, **held, "Perplexity": float(perplexity), "Tokens a second": speed["avg_ts"]}
        )
    records.save(rows, models[0])


if __name__ == "__main__":
    main()
