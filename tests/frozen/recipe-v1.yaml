format_version: 1
description: Kept as it was written, to show that later releases still run it.
stages:
  - convert:
      keep: 0.5
      method: fit
      tokens: 1k
      seq_len: 32
      seed: 3
  - eval:
      windows: 2
      speed: false
