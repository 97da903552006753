#!/bin/sh
# Runs the benchmark beside its peers: run.sh FOLDER [options of `hipfile bench`].
# The machine needs Python with PyTorch and CuPy. The peers are in wheels/.
set -eu
here=$(dirname "$(readlink -f "$0")")
site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT
python3 -m pip install --quiet --no-index --no-deps --no-compile --target "$site" "$here"/wheels/*.whl >&2
PYTHONPATH="$site" "$here/hipfile" bench --peers "$here/peers.py" "$@"
