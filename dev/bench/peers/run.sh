#!/bin/sh
# Runs the benchmark beside its peers: run.sh FOLDER [options of `hipfile bench`].
# For the Python package's benchmarks: run.sh --pytorch FOLDER [parts], --pretrained or --packing.
# The machine needs Python with PyTorch, transformers and CuPy. The rest is in wheels/.
set -eu
here=$(dirname "$(readlink -f "$0")")
site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT
python3 -m pip install --quiet --no-index --no-deps --no-compile --target "$site" "$here"/wheels/*.whl >&2
export PYTHONPATH="$site"
if [ "${1-}" = --pytorch ] || [ "${1-}" = --pretrained ] || [ "${1-}" = --packing ]; then
    script=${1#--}.py
    shift
    python3 "$here/$script" "$@"
else
    "$here/hipfile" bench --peers "$here/peers.py" "$@"
fi
