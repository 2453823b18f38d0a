"""The report of an evaluation or a sweep: a page, with Markdown, CSV and JSON beside it."""
