/* Makes a GPU's reads and writes. One that its page table forbids ends the process, as a memory
 * fault does on a card. */
#include "sim.h"

#include <string.h>

enum access { READ, WRITE };

struct span {
    u8 *bytes;
    u64 size;
};

/* Returns as much of the range as lies in the mapping in which it starts. */
static struct span translate(u32 gpu, enum access access, u64 address, u64 size) {
    struct mapping mapping = page_table_find(gpu, address);
    if (!mapping.size)
        die("memory fault: GPU %u %s %#lx, which is not mapped to it", gpu,
            access == READ ? "read" : "wrote", address);
    if (access == WRITE && !mapping.writable)
        die("memory fault: GPU %u wrote %#lx, which is read-only", gpu, address);
    u64 offset = address - mapping.address;
    return (struct span){.bytes = mapping.bytes + offset, .size = MIN(size, mapping.size - offset)};
}

static void *translate_whole(u32 gpu, enum access access, u64 address, u64 size) {
    struct span span = translate(gpu, access, address, size);
    if (span.size < size)
        die("memory fault: GPU %u used %lu bytes at %#lx, past the end of their mapping", gpu, size,
            address);
    return span.bytes;
}

const void *gpu_readable(u32 gpu, u64 address, u64 size) {
    return translate_whole(gpu, READ, address, size);
}

void *gpu_writable(u32 gpu, u64 address, u64 size) {
    return translate_whole(gpu, WRITE, address, size);
}

void gpu_copy(u32 gpu, u64 to, u64 from, u64 size) {
    for (u64 done = 0; done < size;) {
        struct span source = translate(gpu, READ, from + done, size - done);
        struct span target = translate(gpu, WRITE, to + done, source.size);
        memmove(target.bytes, source.bytes, target.size);
        done += target.size;
    }
}

void gpu_fill(u32 gpu, u64 to, u64 size, const void *pattern, u64 pattern_size) {
    u64 done = MIN(size, pattern_size);
    if (!done)
        return;
    memcpy(gpu_writable(gpu, to, done), pattern, done);
    /* Each copy doubles the part that is filled. */
    for (; done < size; done *= 2)
        gpu_copy(gpu, to + done, to, MIN(done, size - done));
}
