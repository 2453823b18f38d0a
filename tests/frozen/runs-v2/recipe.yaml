stages:
  - convert: {groups: 2, method: fit, tokens: 128, tune: false}
  - uptrain: {batch_size: 2, save_every: 2}
