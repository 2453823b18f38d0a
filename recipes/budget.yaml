format_version: 1
description: Plan each layer's shape for a quarter of the cache, and compare with the source.
stages:
  - convert:
      max_cache: 25%
  - eval
