/* Converts many ranges among F16, BF16 and F32, rounding to the nearest and ties to even.
 * `cargo xtask kernels` turns this into cast.ptx for NVIDIA and cast.hipfb for AMD.
 * src/device/cast_kernel.rs has the same layout.
 *
 * It uses only integers, so that no GPU's handling of subnormals or NaNs can change a bit. */
#include "portable.h"

#define BLOCK_ELEMENTS 8192
/* A thread takes this many neighbouring elements at once. */
#define LANES 4

typedef unsigned short narrow_lanes __attribute__((vector_size(2 * LANES)));
typedef word lanes __attribute__((vector_size(4 * LANES)));

enum { F16, BF16, F32 };

struct cast_row {
    address source;
    address destination;
    word count;
    /* The number of its first thread block. */
    word first;
    word from;
    word to;
};

struct cast_table {
    word row_count;
    word unused;
    struct cast_row rows[127];
};

INLINE word width_of(word type) {
    return type == F32 ? 4 : 2;
}

INLINE word shift_rounded(word value, word bits) {
    return (value + (1u << (bits - 1)) - 1 + (value >> bits & 1)) >> bits;
}

/* These three convert the bits of a value that has no sign. A NaN becomes a quiet one. */
INLINE word f16_to_f32(word value) {
    if (value >= 0x7c00)
        return (value > 0x7c00 ? 0x7fc00000 : 0x7f800000) | value << 13;
    if (value == 0)
        return 0;
    /* A subnormal is shifted until its leading one is where the exponent starts. */
    word shift = value < 0x400 ? __builtin_clz(value) - 21 : 0;
    return (value << (13 + shift)) + ((112 - shift) << 23);
}

INLINE word f32_to_f16(word value) {
    word exponent = value >> 23;
    if (value > 0x7f800000)
        return 0x7e00 | (value >> 13 & 0x3ff);
    if (exponent > 142)
        return 0x7c00;
    if (exponent > 112)
        return shift_rounded(value - (112 << 23), 13);
    return exponent < 102 ? 0 : shift_rounded(0x800000 | (value & 0x7fffff), 126 - exponent);
}

INLINE word f32_to_bf16(word value) {
    return value > 0x7f800000 ? value >> 16 | 0x40 : shift_rounded(value, 16);
}

INLINE word convert(word value, word from, word to) {
    word sign_bit = 8 * width_of(from) - 1;
    word sign = value >> sign_bit;
    value ^= sign << sign_bit;
    if (from == F16)
        value = f16_to_f32(value);
    else if (from == BF16)
        value = (value > 0x7f80 ? value | 0x40 : value) << 16;
    if (to == F16)
        value = f32_to_f16(value);
    else if (to == BF16)
        value = f32_to_bf16(value);
    return value | sign << (8 * width_of(to) - 1);
}

/* Converts elements whose addresses suit one load and one store. */
INLINE void convert_lanes(address source, address destination, word from, word to) {
    lanes values = from == F32 ? LOAD_FROM(lanes, source)
                               : __builtin_convertvector(LOAD_FROM(narrow_lanes, source), lanes);
    values = (lanes){convert(values[0], from, to), convert(values[1], from, to),
                     convert(values[2], from, to), convert(values[3], from, to)};
    if (to == F32)
        STORE_TO(lanes, destination) = values;
    else
        STORE_TO(narrow_lanes, destination) = __builtin_convertvector(values, narrow_lanes);
}

/* Converts one element at any addresses. */
INLINE void convert_bytes(address source, address destination, word from, word to) {
    word value = 0;
    for (word byte = 0; byte < width_of(from); byte++)
        value |= (word)LOAD_FROM(unsigned char, source + byte) << 8 * byte;
    value = convert(value, from, to);
    for (word byte = 0; byte < width_of(to); byte++)
        STORE_TO(unsigned char, destination + byte) = value >> 8 * byte;
}

INLINE void cast_block(const struct cast_table *table, word number) {
    word index = 0;
    for (word step = 64; step; step /= 2)
        if (index + step < table->row_count && table->rows[index + step].first <= number)
            index += step;
    const struct cast_row *row = &table->rows[index];
    word from = row->from, to = row->to;
    word skipped = (number - row->first) * BLOCK_ELEMENTS;
    word left = row->count - skipped;
    word count = left < BLOCK_ELEMENTS ? left : BLOCK_ELEMENTS;
    address source = row->source + skipped * width_of(from);
    address destination = row->destination + skipped * width_of(to);
    word misalignment =
        (source & (LANES * width_of(from) - 1)) | (destination & (LANES * width_of(to) - 1));
    word in_lanes = misalignment ? 0 : count - count % LANES;

    EACH_THREAD(thread) {
        for (word at = thread * LANES; at < in_lanes; at += THREADS * LANES)
            convert_lanes(source + at * width_of(from), destination + at * width_of(to), from, to);
        for (word at = in_lanes + thread; at < count; at += THREADS)
            convert_bytes(source + at * width_of(from), destination + at * width_of(to), from, to);
    }
}

#ifdef KERNEL
void KERNEL hipfile_cast(const struct cast_table table) {
    cast_block(&table, BLOCK_NUMBER);
}
#endif
