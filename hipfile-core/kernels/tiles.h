/* What pack.c and unpack.c share. Each thread block does one job, which is one tile.
 * docs/formats.md specifies a tile, and the crate hipfile-tiles does the same on a CPU.
 * src/device/tile_kernels.rs has the same layouts. */
#pragma once
#include "portable.h"

#define TILE_BYTES (256 << 10)
#define UNIT_BYTES 16

/* A packed tile has a lane for each thread. */
#define LONGEST_CODE 11
#define LENGTHS_BYTES 128
#define HEAD_BYTES (LENGTHS_BYTES + 2 * THREADS)

/* In a tile of changes, two numbers of 16 bits come before the segments' ends. */
#define FIELDS_BYTES 4

enum coding { PLAIN, PACKED, CHANGES, ABSENT };

typedef unsigned char byte;
typedef unsigned short half_word;
typedef unsigned long long long_word;
typedef long_word tile_unit __attribute__((vector_size(UNIT_BYTES)));

struct tile_job {
    address plain;
    /* It is a multiple of 4, unless the tile is plain. */
    address stored;
    address base;
    /* The count of plain bytes, and that of stored ones. */
    word len;
    word size;
    word coding;
    /* The bytes in an element. */
    word width;
    word are_floats;
    word unused;
};

struct tile_table {
    address jobs;
};

SHARED struct tile_job job;
SHARED byte code_lengths[256];

INLINE word least(word first, word second) {
    return first < second ? first : second;
}

/* `count` is at most 32. */
INLINE word low_bits(long_word bits, word count) {
    return bits & ((1ull << count) - 1);
}

INLINE word unit_count(void) {
    return (job.len + UNIT_BYTES - 1) / UNIT_BYTES;
}

/* The raw bytes of a packed tile's unit. */
INLINE word raw_bytes(void) {
    return UNIT_BYTES - UNIT_BYTES / job.width;
}

INLINE word changes_head_bytes(word segments) {
    return (FIELDS_BYTES + 2 * segments + 3) & ~3u;
}

/* The jobs are in the host's memory, so only one thread reads each word. */
INLINE void fetch_job(const struct tile_table *table, word number) {
    EACH_THREAD(thread) {
        address at = table->jobs + number * sizeof job;
        if (thread == 0) {
            job.plain = LOAD_FROM(address, at);
            job.stored = LOAD_FROM(address, at + 8);
            job.base = LOAD_FROM(address, at + 16);
            job.len = LOAD_FROM(word, at + 24);
            job.size = LOAD_FROM(word, at + 28);
            job.coding = LOAD_FROM(word, at + 32);
            job.width = LOAD_FROM(word, at + 36);
            job.are_floats = LOAD_FROM(word, at + 40);
        }
    }
    BARRIER();
}

/* A unit of the job's `len` bytes at `start`. The last is filled up with zeros. */
INLINE tile_unit load_unit(address start, word number) {
    address at = start + number * UNIT_BYTES;
    word len = least(UNIT_BYTES, job.len - number * UNIT_BYTES);
    if (len == UNIT_BYTES && at % UNIT_BYTES == 0)
        return LOAD_FROM(tile_unit, at);
    word step = (at | len) % 4 ? 1 : 4;
    long_word low = 0, high = 0;
    for (word done = 0; done < len; done += step) {
        long_word part = step == 4 ? LOAD_FROM(word, at + done) : LOAD_FROM(byte, at + done);
        low |= done < 8 ? part << 8 * done : 0;
        high |= done < 8 ? 0 : part << 8 * (done - 8);
    }
    return (tile_unit){low, high};
}

/* Stores as much of a unit as lies in the `total` bytes at `start`. */
INLINE void store_unit(address start, word total, word number, tile_unit value) {
    address at = start + number * UNIT_BYTES;
    word len = least(UNIT_BYTES, total - number * UNIT_BYTES);
    if (len == UNIT_BYTES && at % UNIT_BYTES == 0) {
        STORE_TO(tile_unit, at) = value;
        return;
    }
    word step = (at | len) % 4 ? 1 : 4;
    for (word done = 0; done < len; done += step) {
        long_word part = (done < 8 ? value[0] : value[1]) >> 8 * (done % 8);
        if (step == 4)
            STORE_TO(word, at + done) = part;
        else
            STORE_TO(byte, at + done) = part;
    }
}

/* A symbol's code in the order of a stream. Shorter codes come first, and then lower symbols. */
INLINE word code_of(word symbol) {
    word length = code_lengths[symbol], taken = 0, code = 0;
    for (word other = 0; other < 256; other++) {
        word its = code_lengths[other];
        if (its && (its < length || (its == length && other < symbol)))
            taken += 1 << (LONGEST_CODE - its);
    }
    for (word bit = 0; bit < LONGEST_CODE; bit++)
        code = code << 1 | (taken >> bit & 1);
    return code;
}
