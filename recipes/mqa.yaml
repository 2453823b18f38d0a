format_version: 1
description: Mean-pool to one K/V head, and compare with the source.
stages:
  - convert:
      groups: 1
      method: mean
  - eval
