/* Imitates this project's kernels: hipfile-core/kernels/copy.c and examples/kernels/kernels.c.
 * A change to the arguments or the effect of one of those must be made here too.
 * The library's other kernels are not imitated: this runs their own source. */
#include "sim.h"

static _Thread_local u32 running_gpu;
#define LOAD_FROM(type, at) (*(const type *)gpu_readable(running_gpu, at, sizeof(type)))
#define STORE_TO(type, at) (*(type *)gpu_writable(running_gpu, at, sizeof(type)))
#include "../../hipfile-core/kernels/cast.c"
#include "../../hipfile-core/kernels/checksum.c"
#include "../../hipfile-core/kernels/pack.c"
#include "../../hipfile-core/kernels/unpack.c"

#define BY_BLOCKS(kernel, block)                                             \
    static enum progress kernel(const struct launch *launch) {               \
        if (launch->threads[0] != THREADS)                                   \
            die("a block of " #kernel " has %u threads", launch->threads[0]); \
        running_gpu = launch->gpu;                                           \
        for (u32 number = 0; number < launch->blocks[0]; number++)           \
            block(launch->arguments, number);                                \
        return FINISHED;                                                     \
    }

BY_BLOCKS(hipfile_checksum, sum_block)
BY_BLOCKS(hipfile_cast, cast_block)
BY_BLOCKS(hipfile_pack, pack_block)
BY_BLOCKS(hipfile_unpack, unpack_block)

struct row {
    u64 address;
    u32 staged_at;
    u32 len;
};

struct table {
    u64 block;
    u64 to_device;
    u64 late;
    struct row rows[254];
};

/* The host writes these after the launch is queued, and before it runs. */
struct late_words {
    u64 shift;
    u64 end;
};

static void copy_row(u32 gpu, const struct table *table, struct row row) {
    u64 staged = table->block + row.staged_at;
    u64 device = row.address;
    u64 len = row.len;
    if (table->late) {
        const struct late_words *late = gpu_readable(gpu, table->late, sizeof *late);
        u64 left = late->end > device ? late->end - device : 0;
        len = MIN(len, left);
        device += late->shift;
    }
    u64 to = table->to_device ? device : staged;
    u64 from = table->to_device ? staged : device;
    gpu_copy(gpu, to, from, len);

    if (options()->broken_copy && len) {
        u8 *last = gpu_writable(gpu, to + len - 1, 1);
        *last = ~*last;
    }
}

/* The grid's width says how many rows are in use. However deep it is, it copies each row whole. */
static enum progress hipfile_copy(const struct launch *launch) {
    const struct table *table = launch->arguments;
    if (launch->blocks[0] > LENGTH(table->rows))
        die("a launch of hipfile_copy is %u blocks wide, past its table", launch->blocks[0]);
    if (launch->threads[1] != 1)
        die("a block of hipfile_copy is %u threads deep, and would skip bytes", launch->threads[1]);
    for (u32 row = 0; row < launch->blocks[0]; row++)
        copy_row(launch->gpu, table, table->rows[row]);
    return FINISHED;
}

/* Returns the values from `index` on, and lowers `count` to those that lie in one mapping. */
static u32 *values_at(u32 gpu, u64 values, u64 index, u64 *count) {
    u64 address = values + index * sizeof(u32);
    u32 *first = gpu_writable(gpu, address, sizeof *first);
    struct mapping mapping = page_table_find(gpu, address);
    *count = MIN(*count, (mapping.address + mapping.size - address) / sizeof *first);
    return first;
}

struct add {
    u64 sum;
    u64 left;
    u64 right;
    u64 count;
};

static enum progress add(const struct launch *launch) {
    const struct add *args = launch->arguments;
    for (u64 offset = 0; offset < args->count * sizeof(u32); offset += sizeof(u32)) {
        const u32 *left = gpu_readable(launch->gpu, args->left + offset, sizeof *left);
        const u32 *right = gpu_readable(launch->gpu, args->right + offset, sizeof *right);
        u32 *sum = gpu_writable(launch->gpu, args->sum + offset, sizeof *sum);
        *sum = *left + *right;
    }
    return FINISHED;
}

struct affine {
    u8 shift;
    u64 values;
    u32 factor;
    u64 count;
};

static enum progress affine(const struct launch *launch) {
    const struct affine args = *(const struct affine *)launch->arguments;
    for (u64 done = 0; done < args.count;) {
        u64 count = args.count - done;
        u32 *values = values_at(launch->gpu, args.values, done, &count);
        for (u64 i = 0; i < count; i++)
            values[i] = values[i] * args.factor + args.shift;
        done += count;
    }
    return FINISHED;
}

struct stir {
    u64 values;
    u64 count;
    u64 rounds;
};

static void stir_once(u32 gpu, const struct stir *args) {
    for (u64 done = 0; done < args->count;) {
        u64 count = args->count - done;
        u32 *values = values_at(gpu, args->values, done, &count);
        for (u64 i = 0; i < count; i++)
            values[i] = (values[i] ^ (values[i] >> 15)) * 0x2c1b3c6du + 1;
        done += count;
    }
}

/* This one is slow by design, so it stops about once a millisecond to let other queues run. */
static enum progress stir(const struct launch *launch) {
    enum { WORK_PER_TURN = 1 << 20, WORK_PER_ROUND = 32 };
    const struct stir *args = launch->arguments;
    for (u64 work = 0; *launch->rounds_done < args->rounds; work += WORK_PER_ROUND + args->count) {
        if (work > WORK_PER_TURN)
            return WAITING;
        stir_once(launch->gpu, args);
        ++*launch->rounds_done;
    }
    return FINISHED;
}

const struct kernel hipfile_kernels[] = {
    {"hipfile_copy", sizeof(struct table), hipfile_copy},
    {"hipfile_checksum", sizeof(struct checksum_table), hipfile_checksum},
    {"hipfile_cast", sizeof(struct cast_table), hipfile_cast},
    {"hipfile_pack", sizeof(struct tile_table), hipfile_pack},
    {"hipfile_unpack", sizeof(struct tile_table), hipfile_unpack},
    {"add", sizeof(struct add), add},
    {"affine", sizeof(struct affine), affine},
    {"stir", sizeof(struct stir), stir},
    {0},
};
