#!/usr/bin/env bash
# Build a virtual environment that uses a site's MPI. Load the MPI module first.
# Usage: env/site-venv.sh FOLDER [EXTRAS]        for example: env/site-venv.sh ~/rs vllm,deepspeed
# On Cray systems, set MPICC="cc -shared". Tested only with Debian's Open MPI 4.1.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
venv=${1:?usage: env/site-venv.sh FOLDER [EXTRAS]}
export MPICC=${MPICC:-mpicc}

if ! command -v "${MPICC%% *}" >/dev/null; then
    echo "error: there is no ${MPICC%% *}. Load your site's MPI module, or set MPICC." >&2
    exit 2
fi
"${PYTHON:-python3}" -m venv "$venv"
"$venv/bin/pip" install --no-cache-dir --no-binary mpi4py --constraint "$root/env/pins.txt" mpi4py
"$venv/bin/pip" install "${root}${2:+[$2]}"
"$venv/bin/pip" uninstall --yes mpich
"$venv/bin/rankshift" doctor
