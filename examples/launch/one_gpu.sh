#!/bin/sh
# Distil on one GPU. Run it again after a kill, and it goes on from its last save.
# Usage: one_gpu.sh MODEL DATA OUTPUT [more flags, which win]
set -eu
model=${1:?give MODEL} data=${2:?give DATA} output=${3:?give OUTPUT}
shift 3

exec accelerate launch --config_file "$(dirname "$0")/one_gpu.yaml" -m surgery uptrain "$model" \
    --data "$data" -o "$output" --tokens 20M --gradient-checkpointing --resume "$@"
