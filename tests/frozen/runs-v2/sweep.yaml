points: [{groups: 2, method: fit}, {window_layers: 50%, window: 8}, {max_cache: 50%}]
