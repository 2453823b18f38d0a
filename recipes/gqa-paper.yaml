format_version: 1
description: The GQA paper's mean-pooling, then 5% more pre-training. Needs --data and --pretraining-tokens.
stages:
  - convert:
      keep: 0.25
      method: mean
  - uptrain:
      objective: lm
      train: all
      tokens: 5%
  - eval
