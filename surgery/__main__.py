"""`python -m surgery`, which is how launchers start it."""

from surgery.cli import main

main(prog_name="surgery")
