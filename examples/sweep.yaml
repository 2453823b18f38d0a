format_version: 1
description: Two fits with three seeds each, beside a hybrid. Every point is distilled on the same tokens.
points:
  - {linear_layers: 50%}
grid:
  keep: [0.5, 0.25]
  method: fit
  seed: [0, 1, 2]
convert: {tokens: 32k}
uptrain: {tokens: 1M}
eval: {windows: 16}
