/* Chooses each tile's form, and stores that in its job. If the job has a place for the tile, and had
 * that very form, it writes the tile too. So a tile that changes meanwhile cannot leave its place.
 * `cargo xtask kernels` turns this into pack.ptx for NVIDIA and pack.hipfb for AMD. */
#include "tiles.h"

#define CHANGES_IN_SEGMENT 32

/* Neighbouring threads often count the same symbol, so they have this many counters for each. */
#define COUNTERS 8

SHARED word counts[256][COUNTERS];
SHARED byte symbols_by_count[256];
SHARED word weights[511];
SHARED half_word parents[511];
SHARED byte depths[511];
SHARED half_word codes[256];

/* A bit for each unit that differs from the base. */
SHARED word changed_units[TILE_BYTES / UNIT_BYTES / 32];
SHARED word change_count;

/* The words in each thread's stream. */
SHARED word stream_words[THREADS];

/* A stream of the tile's bits. It stores its words from `next` up to `end`, and only counts others. */
struct writer {
    word next;
    word end;
    long_word bits;
    word count;
};

/* Adds the lowest `count` bits, which are at most 32. */
INLINE void put(struct writer *writer, word bits, word count) {
    writer->bits |= (long_word)low_bits(bits, count) << writer->count;
    writer->count += count;
    if (writer->count >= 32) {
        if (writer->next < writer->end)
            STORE_TO(word, job.stored + writer->next) = writer->bits;
        writer->next += 4;
        writer->bits >>= 32;
        writer->count -= 32;
    }
}

/* Fills the last word up with zeros, and gives the count of words if the stream began at 0. */
INLINE word finish(struct writer *writer) {
    put(writer, 0, -writer->count % 32);
    return writer->next / 4;
}

INLINE word words_before(word stream) {
    word words = 0;
    for (word other = 0; other < stream; other++)
        words += stream_words[other];
    return words;
}

/* Lists a stream's end at `ends`, and gives its writer. The streams start at `first`. */
INLINE struct writer begin_stream(word ends, word first, word index) {
    word start = words_before(index), end = start + stream_words[index];
    STORE_TO(half_word, job.stored + ends + 2 * index) = end;
    return (struct writer){first + 4 * start, first + 4 * end, 0, 0};
}

/* Tells the host of the form, and says whether to write the tile. It writes the padding. */
INLINE int choose(address at, word coding, word size) {
    int is_wanted = job.stored && job.coding == coding && job.size == size;
    EACH_THREAD(thread) {
        if (thread == 0) {
            STORE_TO(word, at + 28) = size;
            STORE_TO(word, at + 32) = coding;
        }
        if (is_wanted && thread < -size % UNIT_BYTES)
            STORE_TO(byte, job.stored + size + thread) = 0;
    }
    return is_wanted;
}

/* The element that starts at this bit of a unit. */
INLINE word element_at(tile_unit unit, word shift, word bits) {
    return low_bits((shift < 64 ? unit[0] : unit[1]) >> shift % 64, bits);
}

INLINE void find_changes(word thread) {
    word found = 0, bits = 8 * job.width;
    for (word number = thread; number < unit_count(); number += THREADS) {
        tile_unit differing = load_unit(job.plain, number) ^ load_unit(job.base, number);
        if (!(differing[0] | differing[1]))
            continue;
        ADD_SHARED(changed_units[number / 32], 1u << number % 32);
        for (word shift = 0; shift < 128; shift += bits)
            found += element_at(differing, shift, bits) != 0;
    }
    ADD_SHARED(change_count, found);
}

INLINE void put_unary(struct writer *writer, word zeros) {
    for (; zeros >= 32; zeros -= 32)
        put(writer, 0, 32);
    put(writer, 1u << zeros, zeros + 1);
}

INLINE word log2_of(word value) {
    return 31 - __builtin_clz(value);
}

INLINE word put_segment(struct writer writer, word segment, word segments, word rice) {
    word bits = 8 * job.width, span = (unit_count() + segments - 1) / segments;
    word end = least((segment + 1) * span, unit_count());
    word next = segment * span * UNIT_BYTES / job.width;
    for (word number = segment * span; number < end; number++) {
        word flags = changed_units[number / 32] >> number % 32;
        number += flags ? (word)__builtin_ctz(flags) : 31 - number % 32;
        if (!flags || number >= end)
            continue;
        tile_unit now = load_unit(job.plain, number), before = load_unit(job.base, number);
        word index = number * UNIT_BYTES / job.width;
        for (word shift = 0; shift < 128; shift += bits, index++) {
            word difference = element_at(now, shift, bits) - element_at(before, shift, bits);
            if (!difference)
                continue;
            word is_negative = difference >> (bits - 1) & 1;
            word magnitude = low_bits(is_negative ? -difference : difference, bits);
            put_unary(&writer, (index - next) >> rice);
            put(&writer, index - next, rice);
            put_unary(&writer, log2_of(magnitude));
            put(&writer, magnitude, log2_of(magnitude));
            put(&writer, is_negative, 1);
            next = index + 1;
        }
    }
    return finish(&writer);
}

/* Says whether the tile is absent, or is stored as its changes. */
INLINE int try_changes(address at) {
    EACH_THREAD(thread) {
        for (word index = thread; index < TILE_BYTES / UNIT_BYTES / 32; index += THREADS)
            changed_units[index] = 0;
        if (thread == 0)
            change_count = 0;
    }
    BARRIER();
    EACH_THREAD(thread) {
        find_changes(thread);
    }
    BARRIER();
    word elements = job.len / job.width;
    if (change_count == 0) {
        choose(at, ABSENT, 0);
        return 1;
    }
    if (change_count > elements / 2)
        return 0;

    word rice = log2_of(elements / change_count);
    word segments = change_count < CHANGES_IN_SEGMENT ? 1 : least(change_count / CHANGES_IN_SEGMENT, THREADS);
    EACH_THREAD(segment) {
        if (segment < segments)
            stream_words[segment] = put_segment((struct writer){0}, segment, segments, rice);
    }
    BARRIER();
    word first = changes_head_bytes(segments), size = first + 4 * words_before(segments);
    if (size >= job.len / 2)
        return 0;
    if (choose(at, CHANGES, size)) {
        EACH_THREAD(segment) {
            if (segment == 0)
                STORE_TO(word, job.stored) = rice | segments << 16;
            if (segment == 0 && segments % 2)
                STORE_TO(half_word, job.stored + first - 2) = 0;
            if (segment < segments)
                put_segment(begin_stream(FIELDS_BYTES, first, segment), segment, segments, rice);
        }
    }
    return 1;
}

/* Its top byte is the symbol. */
INLINE word rotated_at(tile_unit unit, word shift, word bits) {
    word element = element_at(unit, shift, bits);
    return low_bits(element << 1 | element >> (bits - 1), bits);
}

/* Makes Huffman's tree, where each of the first `leaves` symbols by count weighs at least `floor`. */
INLINE void build_tree(word leaves, word floor) {
    for (word leaf = 0; leaf < leaves; leaf++) {
        word count = counts[symbols_by_count[leaf]][0];
        weights[leaf] = count > floor ? count : floor;
    }
    word leaf = 0, inner = leaves, root = 2 * leaves - 2;
    for (word node = leaves; node <= root; node++) {
        weights[node] = 0;
        for (int side = 0; side < 2; side++) {
            int takes_leaf = leaf < leaves && (inner == node || weights[leaf] <= weights[inner]);
            word child = takes_leaf ? leaf++ : inner++;
            weights[node] += weights[child];
            parents[child] = node;
        }
    }
    depths[root] = 0;
    for (word node = root; node-- > 0;)
        depths[node] = depths[parents[node]] + 1;
}

INLINE void choose_lengths(void) {
    word leaves = 0;
    for (word symbol = 0; symbol < 256; symbol++)
        leaves += counts[symbol][0] != 0;
    word floor = 1 + (unit_count() * UNIT_BYTES / job.width >> (LONGEST_CODE + 1));
    /* The first leaf is the deepest. */
    do {
        build_tree(leaves, floor);
        floor *= 2;
    } while (depths[0] > LONGEST_CODE);
    for (word leaf = 0; leaf < leaves; leaf++)
        code_lengths[symbols_by_count[leaf]] = leaves > 1 ? depths[leaf] : 1;
}

INLINE void choose_code(void) {
    word bits = 8 * job.width;
    EACH_THREAD(symbol) {
        code_lengths[symbol] = 0;
        for (word counter = 0; counter < COUNTERS; counter++)
            counts[symbol][counter] = 0;
    }
    BARRIER();
    EACH_THREAD(lane) {
        for (word number = lane; number < unit_count(); number += THREADS) {
            tile_unit unit = load_unit(job.plain, number);
            for (word shift = 0; shift < 128; shift += bits)
                ADD_SHARED(counts[rotated_at(unit, shift, bits) >> (bits - 8)][lane % COUNTERS], 1);
        }
    }
    BARRIER();
    EACH_THREAD(symbol) {
        for (word counter = 1; counter < COUNTERS; counter++)
            counts[symbol][0] += counts[symbol][counter];
    }
    BARRIER();
    EACH_THREAD(symbol) {
        word count = counts[symbol][0], rank = 0;
        for (word other = 0; other < 256; other++) {
            word its = counts[other][0];
            rank += its && (its < count || (its == count && other < symbol));
        }
        if (count)
            symbols_by_count[rank] = symbol;
    }
    BARRIER();
    EACH_THREAD(thread) {
        if (thread == 0)
            choose_lengths();
    }
    BARRIER();
    EACH_THREAD(symbol) {
        codes[symbol] = code_lengths[symbol] ? code_of(symbol) : 0;
    }
    BARRIER();
}

INLINE word measure_lane(word lane) {
    word total = 0, bits = 8 * job.width;
    for (word number = lane; number < unit_count(); number += THREADS) {
        tile_unit unit = load_unit(job.plain, number);
        for (word shift = 0; shift < 128; shift += bits)
            total += code_lengths[rotated_at(unit, shift, bits) >> (bits - 8)];
    }
    return (total + 31) / 32;
}

INLINE void put_lane(struct writer writer, word lane) {
    word bits = 8 * job.width, raw_len = raw_bytes();
    for (word number = lane; number < unit_count(); number += THREADS) {
        tile_unit unit = load_unit(job.plain, number);
        word start = HEAD_BYTES + number * raw_len;
        struct writer raw = {start, start + raw_len, 0, 0};
        for (word shift = 0; shift < 128; shift += bits) {
            word rotated = rotated_at(unit, shift, bits), symbol = rotated >> (bits - 8);
            put(&writer, codes[symbol], code_lengths[symbol]);
            put(&raw, rotated, bits - 8);
        }
    }
    finish(&writer);
}

/* Says whether the tile is packed. */
INLINE int try_packing(address at) {
    choose_code();
    EACH_THREAD(lane) {
        stream_words[lane] = measure_lane(lane);
    }
    BARRIER();
    word first = HEAD_BYTES + unit_count() * raw_bytes(), size = first + 4 * words_before(THREADS);
    if (size >= job.len)
        return 0;
    if (choose(at, PACKED, size)) {
        EACH_THREAD(lane) {
            if (lane < LENGTHS_BYTES)
                STORE_TO(byte, job.stored + lane) = code_lengths[2 * lane] | code_lengths[2 * lane + 1] << 4;
            put_lane(begin_stream(LENGTHS_BYTES, first, lane), lane);
        }
    }
    return 1;
}

INLINE void pack_block(const struct tile_table *table, word number) {
    address at = table->jobs + number * sizeof job;
    fetch_job(table, number);
    if ((job.base && try_changes(at)) || (job.are_floats && try_packing(at)))
        return;
    if (choose(at, PLAIN, job.len)) {
        EACH_THREAD(thread) {
            for (word number = thread; number < unit_count(); number += THREADS)
                store_unit(job.stored, job.len, number, load_unit(job.plain, number));
        }
    }
}

#ifdef KERNEL
void KERNEL hipfile_pack(const struct tile_table table) {
    pack_block(&table, BLOCK_NUMBER);
}
#endif
