#!/bin/bash
# One run per array index, which is its seed. Each gets its own folder under outputs/.
#   sbatch --array=0-4 slurm/array.sbatch task=mixed speed=gpu
# speed=gpu picks the precision, the kernels and the micro-batches that suit the GPUs. Without it they run float32.
# Options of sbatch itself (--partition, --account, --time, ...) go before the file's name.
#SBATCH --job-name=lockstep
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --array=0-2
set -euo pipefail

# shellcheck source=slurm/train.sh
source slurm/train.sh "seed=$SLURM_ARRAY_TASK_ID" "$@"
