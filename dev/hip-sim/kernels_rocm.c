/* Imitates the kernels with which ROCm's own runtimes copy, fill, wait and write. The arguments are
 * those of ROCm 6.3, and each struct ends with the last one that is needed here. */
#include "sim.h"

/* HIP's kernels. */

struct copy_buffer {
    u64 from;
    u64 to;
    u64 size;
};

static enum progress copy_buffer(const struct launch *launch) {
    const struct copy_buffer *args = launch->arguments;
    gpu_copy(launch->gpu, args->to, args->from, args->size);
    return FINISHED;
}

struct fill_buffer {
    u64 start;
    u64 pattern;
    u32 pattern_units;
    u32 unit_size;
    u64 end;
};

static enum progress fill_buffer(const struct launch *launch) {
    const struct fill_buffer *args = launch->arguments;
    u64 pattern_size = (u64)args->pattern_units * args->unit_size;
    const void *pattern = gpu_readable(launch->gpu, args->pattern, pattern_size);
    if (args->end > args->start)
        gpu_fill(launch->gpu, args->start, args->end - args->start, pattern, pattern_size);
    return FINISHED;
}

/* Here and in a wait, one of the two addresses is zero. */
struct write_value {
    u64 address_32;
    u64 address_64;
    u64 value;
};

static enum progress write_value(const struct launch *launch) {
    const struct write_value *args = launch->arguments;
    if (args->address_32)
        STORE((u32 *)gpu_writable(launch->gpu, args->address_32, sizeof(u32)), args->value);
    else
        STORE((u64 *)gpu_writable(launch->gpu, args->address_64, sizeof(u64)), args->value);
    return FINISHED;
}

struct wait_value {
    u64 address_32;
    u64 address_64;
    u64 value;
    u32 condition;
    u32 padding;
    u64 mask;
};

enum { WAIT_AT_LEAST, WAIT_EQUAL, WAIT_AND, WAIT_NOR };

static bool holds(u32 condition, u64 word, u64 value, u64 mask) {
    switch (condition) {
    case WAIT_AT_LEAST: return (word & mask) >= value;
    case WAIT_EQUAL: return (word & mask) == value;
    case WAIT_AND: return word & mask & value;
    case WAIT_NOR: return ~(word | value) & mask;
    default: die("unknown condition %u in a wait", condition);
    }
}

static enum progress wait_value(const struct launch *launch) {
    const struct wait_value *args = launch->arguments;
    bool met;
    if (args->address_32) {
        const u32 *word = gpu_readable(launch->gpu, args->address_32, sizeof *word);
        met = holds(args->condition, LOAD(word), (u32)args->value, (u32)args->mask);
    } else {
        const u64 *word = gpu_readable(launch->gpu, args->address_64, sizeof *word);
        met = holds(args->condition, LOAD(word), args->value, args->mask);
    }
    u64 address = args->address_32 ?: args->address_64;
    if (!page_table_find(launch->gpu, address).coherent)
        die("a wait polls %#lx, which is not coherent, so a card could spin for ever", address);
    return met ? FINISHED : WAITING;
}

/* The heap serves malloc within kernels, which none of the imitated ones calls. */
static enum progress init_heap(const struct launch *launch) {
    (void)launch;
    return FINISHED;
}

/* The HSA runtime's kernels. They work in phases, each of which starts where the last one ended. */

struct position {
    u64 from;
    u64 to;
};

struct copy_aligned {
    struct position phases[4];
    struct position end;
};

struct copy_misaligned {
    struct position phases[2];
    struct position end;
};

static enum progress copy_between(u32 gpu, struct position start, struct position end) {
    gpu_copy(gpu, start.to, start.from, end.from - start.from);
    return FINISHED;
}

static enum progress copy_aligned(const struct launch *launch) {
    const struct copy_aligned *args = launch->arguments;
    return copy_between(launch->gpu, args->phases[0], args->end);
}

static enum progress copy_misaligned(const struct launch *launch) {
    const struct copy_misaligned *args = launch->arguments;
    return copy_between(launch->gpu, args->phases[0], args->end);
}

struct fill {
    u64 phases[2];
    u64 end;
    u32 pattern;
};

static enum progress fill(const struct launch *launch) {
    const struct fill *args = launch->arguments;
    u64 start = args->phases[0];
    gpu_fill(launch->gpu, start, args->end - start, &args->pattern, sizeof args->pattern);
    return FINISHED;
}

const struct kernel rocm_kernels[] = {
    {"__amd_rocclr_copyBuffer", sizeof(struct copy_buffer), copy_buffer},
    {"__amd_rocclr_fillBufferAligned", sizeof(struct fill_buffer), fill_buffer},
    {"__amd_rocclr_streamOpsWrite", sizeof(struct write_value), write_value},
    {"__amd_rocclr_streamOpsWait", sizeof(struct wait_value), wait_value},
    {"__amd_rocclr_initHeap", 0, init_heap},
    {"CopyAligned", sizeof(struct copy_aligned), copy_aligned},
    {"CopyMisaligned", sizeof(struct copy_misaligned), copy_misaligned},
    {"Fill", sizeof(struct fill), fill},
    {0},
};
