#!/bin/bash
# Several nodes, one rank per GPU. From the project's root:
#   sbatch --nodes=4 slurm/multi_node.sbatch task=mixed speed=gpu data.batch_size=256
# speed=gpu picks the precision, the kernels and the micro-batches that suit the GPUs. Without it they run float32.
# Options of sbatch itself (--partition, --account, --time, ...) go before the file's name.
#SBATCH --job-name=lockstep
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# shellcheck source=slurm/train.sh
source slurm/train.sh "$@"
