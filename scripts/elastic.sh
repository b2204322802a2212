#!/bin/bash
# One node of a run that grows when a node joins, and survives when one is lost. From the project's root, on each node:
#   scripts/elastic.sh node1 first-try task=mixed exact=16
# The nodes meet at HOST, so start there, and choose one that will stay. NAME and the settings decide the run's folder.
# Options for torchrun, in the form --nnodes=2:8, go before the settings, and replace those below.
set -euo pipefail

if [[ $# -lt 2 || $1 == -* || $2 == -* || $1$2 == *=* ]]; then
  echo "usage: $0 HOST[:PORT] NAME [--torchrun-option=value ...] [key=value ...]" >&2
  exit 2
fi
options=(--rdzv-backend=c10d --rdzv-endpoint="$1" --rdzv-id="$2" --rdzv-conf=last_call_timeout=10)
options+=(--nnodes=1:4 --nproc-per-node=auto --max-restarts=20)
shift 2
while [[ ${1:-} == --*=* ]]; do
  options+=("$1")
  shift
done

python=python
[[ -x .venv/bin/python ]] && python=.venv/bin/python

# torchrun itself reads this. Without it, a node that joins waits for an address that the others never send again.
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1
exec "${PYTHON:-$python}" -m torch.distributed.run "${options[@]}" -m src.train "$@"
