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
# Of two pins of one package, that in the file $FIRST_PINS counts.
pins=$(mktemp)
trap 'rm "$pins"' EXIT
awk -F== '!seen[$1]++' ${FIRST_PINS:+"$FIRST_PINS"} "$root/env/pins.txt" >"$pins"
# As a variable, they take the place of constraints that are meant for the machine's own torch.
PIP_CONSTRAINT=$pins "$venv/bin/pip" install --quiet --editable "${root}[dev]" "$@"
