#!/usr/bin/env bash
# Build a virtual environment with rankshift and its development tools, at the pinned versions.
# Usage: env/setup.sh FOLDER [PACKAGE ...]
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
venv=${1:?usage: env/setup.sh FOLDER [PACKAGE ...]}
shift
python=${PYTHON:-python3}

if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "error: rankshift needs Python 3.11 or newer. Name one: make PYTHON=python3.11" >&2
    exit 2
fi
[ -x "$venv/bin/pip" ] || "$python" -m venv "$venv"
echo "Installing into $venv. The first time takes a few minutes."
"$venv/bin/pip" install --quiet --constraint "$root/env/pins.txt" --editable "${root}[dev]" "$@"
