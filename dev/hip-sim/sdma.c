/* Runs the packets of a copy engine's queue. AMD calls such an engine SDMA. */
#include "sim.h"

/* A packet is made of 32-bit words, so its 64-bit fields are not aligned. */
#define PACKET struct __attribute__((packed))

/* These are the low half of a header: an operation, and above it a variant. */
enum {
    OPERATION_BITS = 0xffff,
    NOTHING = 0x0000,
    COPY = 0x0001,
    FENCE = 0x0005,
    TRAP = 0x0006,
    POLL = 0x0008,
    ATOMIC = 0x000a,
    FILL = 0x000b,
    TIMESTAMP = 0x020d,
    CACHE_CONTROL = 0x0111,
};

/* Each of these functions returns the packet's size in bytes, or this if the packet must wait. */
enum { NOT_YET = 0 };

static size_t run_nothing(u32 header) {
    enum { COUNT_SHIFT = 16, COUNT_MASK = 0x3fff };
    u32 padding_words = header >> COUNT_SHIFT & COUNT_MASK;
    return (1 + padding_words) * sizeof(u32);
}

static size_t run_copy(u32 gpu, const void *bytes) {
    const PACKET {
        u32 header;
        u32 last_byte : 30;
        u32 : 2;
        u32 byte_order;
        u64 from;
        u64 to;
    } *packet = bytes;
    gpu_copy(gpu, packet->to, packet->from, packet->last_byte + 1ull);
    log_work("SDMA copy");
    return sizeof *packet;
}

static size_t run_fill(u32 gpu, const void *bytes) {
    const PACKET {
        u32 header;
        u64 to;
        u32 pattern;
        u32 last_word_offset : 22;
        u32 : 10;
    } *packet = bytes;
    u32 pattern = packet->pattern;
    gpu_fill(gpu, packet->to, packet->last_word_offset + sizeof pattern, &pattern, sizeof pattern);
    log_work("SDMA fill");
    return sizeof *packet;
}

static size_t run_fence(u32 gpu, const void *bytes) {
    const PACKET {
        u32 header;
        u64 address;
        u32 value;
    } *packet = bytes;
    u32 *word = gpu_writable(gpu, packet->address, sizeof *word);
    STORE(word, packet->value);
    log_work("SDMA fence");
    return sizeof *packet;
}

static size_t run_trap(const void *bytes) {
    const PACKET {
        u32 header;
        u32 event;
    } *packet = bytes;
    event_set(packet->event);
    log_work("SDMA trap");
    return sizeof *packet;
}

/* The runtime polls memory only for equality, and a register only to flush a cache. */
static size_t run_poll(u32 gpu, const void *bytes) {
    const PACKET {
        u32 : 31;
        u32 polls_memory : 1;
        u64 address;
        u32 wanted;
        u32 mask;
        u32 interval;
    } *packet = bytes;
    if (packet->polls_memory) {
        const u32 *word = gpu_readable(gpu, packet->address, sizeof *word);
        if ((LOAD(word) & packet->mask) != packet->wanted)
            return NOT_YET;
    }
    log_work("SDMA poll");
    return sizeof *packet;
}

/* The runtime's only atomic operation is a 64-bit addition. */
static size_t run_atomic(u32 gpu, const void *bytes) {
    const PACKET {
        u32 header;
        u64 address;
        u64 addend;
        u64 comparand;
        u32 interval;
    } *packet = bytes;
    u64 *word = gpu_writable(gpu, packet->address, sizeof *word);
    __atomic_fetch_add(word, packet->addend, __ATOMIC_SEQ_CST);
    log_work("SDMA atomic");
    return sizeof *packet;
}

static size_t run_timestamp(u32 gpu, const void *bytes) {
    const PACKET {
        u32 header;
        u64 address;
    } *packet = bytes;
    u64 *time = gpu_writable(gpu, packet->address, sizeof *time);
    *time = gpu_ticks();
    log_work("SDMA timestamp");
    return sizeof *packet;
}

/* The simulator has no caches. */
static size_t run_cache_control(void) {
    enum { WORDS = 5 };
    log_work("SDMA cache flush");
    return WORDS * sizeof(u32);
}

static size_t run(u32 gpu, const u32 *packet) {
    switch (*packet & OPERATION_BITS) {
    case NOTHING: return run_nothing(*packet);
    case COPY: return run_copy(gpu, packet);
    case FILL: return run_fill(gpu, packet);
    case FENCE: return run_fence(gpu, packet);
    case TRAP: return run_trap(packet);
    case POLL: return run_poll(gpu, packet);
    case ATOMIC: return run_atomic(gpu, packet);
    case TIMESTAMP: return run_timestamp(gpu, packet);
    case CACHE_CONTROL: return run_cache_control();
    default: die("unknown SDMA packet %#x", *packet);
    }
}

/* The runtime pads the end of the ring, so no packet wraps around. */
enum progress sdma_run_packet(struct queue *queue) {
    u64 position = *queue->read_position;
    if (position >= LOAD(queue->doorbell))
        return WAITING;
    size_t size = run(queue->gpu, (const u32 *)(queue->ring + position % queue->ring_size));
    if (size == NOT_YET)
        return WAITING;
    STORE(queue->read_position, position + size);
    return FINISHED;
}
