"""The dataclasses that the public functions return and --json prints. No torch."""
