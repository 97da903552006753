/* Decodes tiles. It trusts no stored byte: it reads only the job's `size` bytes, and writes only its
 * `len`. The host has checked that a packed tile has room for its head and its raw bytes.
 * `cargo xtask kernels` turns this into unpack.ptx for NVIDIA and unpack.hipfb for AMD. */
#include "tiles.h"

/* For each value of a stream's next bits: the symbol in the high byte, and its length in the low. */
SHARED half_word decoding[1 << LONGEST_CODE];

/* A stream of the tile's bits, whose words lie from `next` to `end`. Zeros follow those. */
struct reader {
    word next;
    word end;
    long_word bits;
    word count;
};

INLINE struct reader reader_of(word start, word end) {
    return (struct reader){start, least(end, job.size), 0, 0};
}

/* At least 32 of the result's bits count. */
INLINE word peek(struct reader *reader) {
    if (reader->count < 32) {
        long_word more = reader->next < reader->end ? LOAD_FROM(word, job.stored + reader->next) : 0;
        reader->bits |= more << reader->count;
        reader->count += 32;
        reader->next += 4;
    }
    return reader->bits;
}

INLINE word take(struct reader *reader, word count) {
    word bits = low_bits(peek(reader), count);
    reader->bits >>= count;
    reader->count -= count;
    return bits;
}

/* The stream with this index, of those that start at `first` and have their ends listed at `ends`. */
INLINE struct reader stream_of(word ends, word first, word index) {
    word start = index ? LOAD_FROM(half_word, job.stored + ends + 2 * index - 2) : 0;
    word end = LOAD_FROM(half_word, job.stored + ends + 2 * index);
    return reader_of(first + 4 * start, first + 4 * end);
}

/* Half a unit. */
INLINE long_word decode_half(struct reader *codes, struct reader *raw, word bits) {
    long_word half = 0;
    for (word shift = 0; shift < 64; shift += bits) {
        word entry = decoding[low_bits(peek(codes), LONGEST_CODE)];
        take(codes, entry & 255);
        word rotated = entry >> 8 << (bits - 8) | take(raw, bits - 8);
        half |= (long_word)(rotated >> 1 | (rotated & 1) << (bits - 1)) << shift;
    }
    return half;
}

INLINE void unpack(void) {
    EACH_THREAD(symbol) {
        word length = LOAD_FROM(byte, job.stored + symbol / 2) >> symbol % 2 * 4 & 15;
        code_lengths[symbol] = length <= LONGEST_CODE ? length : 0;
        for (word entry = symbol; entry < 1 << LONGEST_CODE; entry += THREADS)
            decoding[entry] = 0;
    }
    BARRIER();
    EACH_THREAD(symbol) {
        word length = code_lengths[symbol];
        if (length)
            for (word entry = code_of(symbol); entry < 1 << LONGEST_CODE; entry += 1 << length)
                decoding[entry] = symbol << 8 | length;
    }
    BARRIER();
    EACH_THREAD(lane) {
        word units = unit_count(), raw_len = raw_bytes(), bits = 8 * job.width;
        struct reader codes = stream_of(LENGTHS_BYTES, HEAD_BYTES + units * raw_len, lane);
        for (word number = lane; number < units; number += THREADS) {
            word start = HEAD_BYTES + number * raw_len;
            struct reader raw = reader_of(start, start + raw_len);
            long_word low = decode_half(&codes, &raw, bits), high = decode_half(&codes, &raw, bits);
            store_unit(job.plain, job.len, number, (tile_unit){low, high});
        }
    }
}

/* Passes zeros and the one that ends them, and gives their count. Says whether there was a one. */
INLINE int take_unary(struct reader *reader, word *zeros) {
    for (*zeros = 0; !peek(reader); *zeros += 32) {
        take(reader, 32);
        if (!reader->bits && reader->next >= reader->end)
            return 0;
    }
    word last = __builtin_ctz(peek(reader));
    take(reader, last + 1);
    *zeros += last;
    return 1;
}

/* An element need not be aligned. */
INLINE void add_to_element(address at, word difference) {
    word value = 0;
    for (word index = 0; index < job.width; index++)
        value |= (word)LOAD_FROM(byte, at + index) << 8 * index;
    value += difference;
    for (word index = 0; index < job.width; index++)
        STORE_TO(byte, at + index) = value >> 8 * index;
}

INLINE void apply_segment(word segment, word segments) {
    word rice = LOAD_FROM(half_word, job.stored) % 32;
    word span = (unit_count() + segments - 1) / segments * UNIT_BYTES / job.width;
    word end = least((segment + 1) * span, job.len / job.width);
    struct reader reader = stream_of(FIELDS_BYTES, changes_head_bytes(segments), segment);
    word quotient, exponent;
    for (long_word index = segment * span; take_unary(&reader, &quotient); index++) {
        index += (long_word)quotient << rice | take(&reader, rice);
        if (index >= end || !take_unary(&reader, &exponent))
            return;
        word magnitude = 1u << exponent % 32 | take(&reader, exponent % 32);
        add_to_element(job.plain + index * job.width, take(&reader, 1) ? -magnitude : magnitude);
    }
}

INLINE void unpack_block(const struct tile_table *table, word number) {
    fetch_job(table, number);
    if (job.coding == PACKED) {
        unpack();
        return;
    }
    EACH_THREAD(thread) {
        if (job.coding == PLAIN) {
            for (word number = thread; number < unit_count(); number += THREADS)
                store_unit(job.plain, job.len, number, load_unit(job.stored, number));
        } else if (job.coding == CHANGES) {
            word segments = least(LOAD_FROM(half_word, job.stored + 2), THREADS);
            if (thread < segments && changes_head_bytes(segments) <= job.size)
                apply_segment(thread, segments);
        }
    }
}

#ifdef KERNEL
void KERNEL hipfile_unpack(const struct tile_table table) {
    unpack_block(&table, BLOCK_NUMBER);
}
#endif
