/* The library's checksum and cast kernels, for the host. An address without the double's tag faults. */

#define TAG (1ull << 54)
#define LOAD_FROM(type, at) (*(const type *)((at) ^ TAG))
#define STORE_TO(type, at) (*(type *)((at) ^ TAG))

#include "../../../hipfile-core/kernels/cast.c"
#include "../../../hipfile-core/kernels/checksum.c"

void hip_double_sum_block(const struct checksum_table *table, word number) {
    sum_block(table, number);
}

void hip_double_cast_block(const struct cast_table *table, word number) {
    cast_block(table, number);
}
