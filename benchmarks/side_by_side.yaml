format_version: 1
description: Each method on a small budget.
model: HuggingFaceTB/SmolLM2-135M-Instruct
points:
  - {groups: 1, method: fit}
  - {linear_layers: "0,2,4,6,8,10,12,14,16,18,20,22,24,26,28"}  # the pattern that llama.cpp loads
  - {latent_dim: 64, rope_dim: 64, latent_norm: true}
  - {latent_dim: 64, rope_dim: 64}
convert: {tokens: 8k, seq_len: 512, tune: false}
eval: {seq_len: 512, windows: 4, recall_lengths: [64, 256], chat: false}
