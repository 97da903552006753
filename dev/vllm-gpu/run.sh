#!/bin/sh
# Runs the benchmark and the tests in real vLLM: run.sh FOLDER [options of pytest].
# FOLDER needs 30 GB. The engines' logs stay in it.
set -eu
here=$(dirname "$(readlink -f "$0")")
mkdir -p "$1/logs"
LOG_FOLDER=$(readlink -f "$1/logs")
WORK_FOLDER=$(mktemp -d -p "$(readlink -f "$1")")
shift
trap 'rm -rf "$WORK_FOLDER"' EXIT
site=$WORK_FOLDER/site
mkdir "$site"
tar -xJf "$here"/vllm-*.tar.xz -C "$site"
python3 -m zipfile -e "$here"/hipfile_rs-*.whl "$site"
python3 -m compileall -qq -j0 "$site" || true
export LOG_FOLDER WORK_FOLDER PYTHONPATH="$site:$here" PYTHONUNBUFFERED=1
cd "$here"
python3 -m pytest -q -s -p no:cacheprovider bench.py test_engines.py "$@"
