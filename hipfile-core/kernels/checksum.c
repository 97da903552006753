/* Takes the CRC-32C of each block of many ranges, with one thread block for each.
 * `cargo xtask kernels` turns this into checksum.ptx for NVIDIA and checksum.hipfb for AMD.
 * src/device/checksum_kernel.rs has the same layout, and src/base/crc.rs explains the arithmetic.
 *
 * In each round the threads read neighbouring units, so that their loads coalesce. The rounds are
 * counted back from the block's end, so a thread's last unit is always equally far from there. */
#include "portable.h"

#define BLOCK_BYTES (256 << 10)
#define UNIT_BYTES 16
#define ROUND_BYTES (THREADS * UNIT_BYTES)
#define POLYNOMIAL 0x82f63b78u

typedef word unit __attribute__((vector_size(UNIT_BYTES)));

struct checksum_table {
    /* Where each thread block stores its result, by its number. */
    address sums;
    word row_count;
    /* Four bytes that, put before a block, stand for the CRC's start value. */
    word lead;
    /* Multiplying by entry n shifts a CRC by n units. The last is for a round. */
    word shifts[THREADS + 1];
    word unused;
    struct {
        address start;
        word len;
        /* The number of its first thread block. */
        word first;
    } rows[190];
};

/* Each entry shifts one byte of a word by a round. */
SHARED word round_shifts[4][256];
SHARED word shares[THREADS];

INLINE word shift_bit(word value) {
    return value >> 1 ^ (-(value & 1) & POLYNOMIAL);
}

INLINE word multiply(word value, word factor) {
    word product = 0;
    for (int bit = 31; bit >= 0; bit--) {
        product ^= -(factor >> bit & 1) & value;
        value = shift_bit(value);
    }
    return product;
}

INLINE word shift_word(word value) {
    for (int bit = 0; bit < 32; bit++)
        value = shift_bit(value);
    return value;
}

INLINE word shift_round(word value) {
    return round_shifts[0][value & 255] ^ round_shifts[1][value >> 8 & 255] ^
           round_shifts[2][value >> 16 & 255] ^ round_shifts[3][value >> 24];
}

/* Reads four bytes one by one. Before the block's start there is `lead`, and zeros before that. */
INLINE word gather(address start, int offset, word lead) {
    word value = 0;
    for (int at = offset + 3; at >= offset; at--) {
        word before = at >= -4 ? lead >> 8 * (at & 3) & 255 : 0;
        value = value << 8 | (at >= 0 ? LOAD_FROM(unsigned char, start + at) : before);
    }
    return value;
}

/* What one thread's units add to the block's CRC, as if the last of them ended the block. */
INLINE word sum_units(address start, int len, word thread, word lead) {
    int rounds = (len + 4 + ROUND_BYTES - 1) / ROUND_BYTES;
    int is_aligned = (start + len) % UNIT_BYTES == 0;
    unit sums = {0, 0, 0, 0};
    for (int at = len - rounds * ROUND_BYTES + (int)thread * UNIT_BYTES; at < len; at += ROUND_BYTES) {
        unit next = {0, 0, 0, 0};
        if (is_aligned && at >= 0)
            next = LOAD_FROM(unit, start + at);
        else if (at > -4 - UNIT_BYTES)
            next = (unit){gather(start, at, lead), gather(start, at + 4, lead),
                          gather(start, at + 8, lead), gather(start, at + 12, lead)};
        sums = next ^ (unit){shift_round(sums[0]), shift_round(sums[1]), shift_round(sums[2]),
                             shift_round(sums[3])};
    }
    word sum = shift_word(sums[0]);
    sum = shift_word(sum ^ sums[1]);
    sum = shift_word(sum ^ sums[2]);
    return shift_word(sum ^ sums[3]);
}

INLINE void sum_block(const struct checksum_table *table, word number) {
    word row = 0;
    for (word step = 128; step; step /= 2)
        if (row + step < table->row_count && table->rows[row + step].first <= number)
            row += step;
    word skipped = (number - table->rows[row].first) * BLOCK_BYTES;
    word left = table->rows[row].len - skipped;
    address start = table->rows[row].start + skipped;
    int len = left < BLOCK_BYTES ? left : BLOCK_BYTES;

    EACH_THREAD(thread) {
        for (int byte = 0; byte < 4; byte++)
            round_shifts[byte][thread] = multiply(thread << 8 * byte, table->shifts[THREADS]);
    }
    BARRIER();
    EACH_THREAD(thread) {
        word sum = sum_units(start, len, thread, table->lead);
        shares[thread] = multiply(sum, table->shifts[THREADS - 1 - thread]);
    }
    BARRIER();
    EACH_THREAD(thread) {
        if (thread == 0) {
            word sum = ~0u;
            for (word other = 0; other < THREADS; other++)
                sum ^= shares[other];
            STORE_TO(word, table->sums + number * sizeof sum) = sum;
        }
    }
}

#ifdef KERNEL
void KERNEL hipfile_checksum(const struct checksum_table table) {
    sum_block(&table, BLOCK_NUMBER);
}
#endif
