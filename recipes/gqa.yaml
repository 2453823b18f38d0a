format_version: 1
description: Mean-pool to a quarter of the K/V heads, as in the GQA paper, and compare with the source.
stages:
  - convert:
      keep: 0.25
      method: mean
  - eval
