format_version: 1
description: Each method on a small budget.
model: HuggingFaceTB/SmolLM2-135M-Instruct
points:
  - {groups: 1, method: mean}
  - {groups: 1, method: fit}
  - {latent_dim: 160, rope_dim: 32}
  - {latent_dim: 96, rope_dim: 32}
  - {latent_dim: 64, rope_dim: 64}
  - {latent_dim: 64, rope_dim: 64, latent_norm: true}
  - {linear_layers: 50%}
  - {linear_layers: "0,2,4,6,8,10,12,14,16,18,20,22,24,26,28"}  # the pattern that llama.cpp loads
convert: {tokens: 8k, seq_len: 512, tune: false}
eval: {seq_len: 512, windows: 4, recall_lengths: [64, 256], chat: false}
