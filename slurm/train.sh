# shellcheck shell=bash
# The body of every sbatch file here. Load your site's modules at its top.

python=python
[[ -x .venv/bin/python ]] && python=.venv/bin/python

# srun does not inherit this from sbatch in every release of SLURM.
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1}

# The ranks get their signals from SLURM. This shell must outlive them while they save.
trap : TERM USR1
srun --kill-on-bad-exit=1 "${PYTHON:-$python}" -m src.train "$@"
