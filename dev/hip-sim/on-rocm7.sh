#!/bin/bash
# Runs a program on the glibc that came with ROCm 7, which is under ROCM_PATH. Usage: on-rocm7.sh PROGRAM ...
set -eu
libraries=$ROCM_PATH/lib/x86_64-linux-gnu
loader=$libraries/ld-linux-x86-64.so.2
program=$(realpath --no-symlinks "$(type -P "$1")")
shift

case $program in
*/cargo)
    # Cargo needs no GPU, and has this script start the programs that it has built.
    exec "$program" "$@"
    ;;
*/target/*)
    # Our programs start themselves again, so a copy beside each has the loader written into it.
    copy=$program.rocm7
    if ! [[ $copy -nt $program && $copy -nt $loader ]]; then
        "$loader" --library-path "$libraries" "$ROCM_PATH/bin/patchelf" --output "$copy.$$" \
            --set-interpreter "$loader" --force-rpath --add-rpath "$libraries" "$program"
        mv "$copy.$$" "$copy"
    fi
    exec -a "$program" "$copy" "$@"
    ;;
*)
    exec "$loader" --library-path "$libraries${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}" "$program" "$@"
    ;;
esac
