#!/bin/bash
# DeepSpeed on several nodes; it needs the deepspeed extra. From the project's root:
#   sbatch slurm/deepspeed.sbatch task=mixed speed=gpu strategy.stage=2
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
source slurm/train.sh strategy=deepspeed "$@"
