#!/bin/sh
# Distil on several nodes, sharded. MODEL, DATA and OUTPUT must be on a disk that all of them see.
# Usage, from this folder: sbatch slurm.sh MODEL DATA OUTPUT [more flags, which win]
#SBATCH --job-name=uptrain
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --requeue
set -eu
model=${1:?give MODEL} data=${2:?give DATA} output=${3:?give OUTPUT}
shift 3
processes=$((SLURM_NNODES * SLURM_GPUS_ON_NODE))
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

# The inner shell runs on each node, where SLURM_NODEID is that node's own.
exec srun --kill-on-bad-exit=1 sh -c 'exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' launch \
    --config_file "$SLURM_SUBMIT_DIR/fsdp.yaml" --num_machines "$SLURM_NNODES" --num_processes "$processes" \
    --main_process_ip "$first_node" --main_process_port 29500 \
    -m surgery uptrain "$model" --data "$data" -o "$output" --tokens 2B --batch-size $((4 * processes)) \
    --micro-batch-size 4 --gradient-checkpointing --resume "$@"
