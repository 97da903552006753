/* The library's kernels other than the copy's, for the host. An address without the double's tag faults. */

#define TAG (1ull << 54)
#define LOAD_FROM(type, at) (*(const type *)((at) ^ TAG))
#define STORE_TO(type, at) (*(type *)((at) ^ TAG))

#include "../../../hipfile-core/kernels/cast.c"
#include "../../../hipfile-core/kernels/checksum.c"
#include "../../../hipfile-core/kernels/pack.c"
#include "../../../hipfile-core/kernels/unpack.c"

void hip_double_sum_block(const struct checksum_table *table, word number) {
    sum_block(table, number);
}

void hip_double_cast_block(const struct cast_table *table, word number) {
    cast_block(table, number);
}

void hip_double_pack_block(const struct tile_table *table, word number) {
    pack_block(table, number);
}

void hip_double_unpack_block(const struct tile_table *table, word number) {
    unpack_block(table, number);
}
