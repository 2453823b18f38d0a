format_version: 1
description: Swap the half of the layers that lose least to linear attention, distil, and compare with the source.
stages:
  - convert:
      linear_layers: 50%
  - uptrain
  - eval
