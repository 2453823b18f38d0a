points: [{groups: 2}, {groups: 2, method: fit}, {linear_layers: 50%}, {latent_dim: 12}]
