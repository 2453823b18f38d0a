#!/bin/sh
# Distil a 13B model on eight GPUs of 40 GB or more, sharded.
# Usage: eight_gpus.sh MODEL DATA OUTPUT [more flags, which win]
set -eu
model=${1:?give MODEL} data=${2:?give DATA} output=${3:?give OUTPUT}
shift 3

exec accelerate launch --config_file "$(dirname "$0")/fsdp.yaml" -m surgery uptrain "$model" \
    --data "$data" -o "$output" --tokens 500M --batch-size 32 --micro-batch-size 4 \
    --gradient-checkpointing --resume "$@"
