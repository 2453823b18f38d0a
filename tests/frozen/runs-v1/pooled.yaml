points: [{groups: 2}]
