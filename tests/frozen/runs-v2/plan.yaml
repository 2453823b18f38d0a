format_version: 1
description: A plan with 39.6% of the cache at 128 tokens.
model: /released/source
stages:
- convert:
    layers:
      '0': heads 2
      '1': latent 24+4
      '2': heads 1
    data: text.txt
    tokens: 128
    seq_len: 16
    context: 128
- eval:
    quick: true
