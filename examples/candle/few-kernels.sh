#!/bin/sh
# Takes nvcc's place in candle's build. The kernels for quantized models, experts, convolutions and
# sorting are most of that build, and GPT-2 uses none of them, so each becomes an empty module.
for argument; do
    shift
    case $argument in
    */affine.cu | */binary.cu | */cast.cu | */fill.cu | */indexing.cu | */reduce.cu | */ternary.cu | */unary.cu) ;;
    *.cu)
        argument=$OUT_DIR/$(basename "$argument")
        : >"$argument"
        ;;
    esac
    set -- "$@" "$argument"
done
exec nvcc "$@"
