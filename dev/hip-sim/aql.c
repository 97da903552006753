/* Runs the packets of a compute queue, which are in HSA's Architected Queuing Language. */
#include "sim.h"

#include <hsa/amd_hsa_signal.h>
#include <hsa/hsa.h>
#include <hsa/hsa_ext_amd.h>

/* This vendor's packet carries PM4 commands. The runtime uses it only to flush caches. */
enum { AMD_PACKET_TYPE_PM4 = 1 };

/* Every kind has its header first, and its completion signal last. */
union packet {
    u16 header;
    hsa_amd_vendor_packet_header_t vendor;
    hsa_kernel_dispatch_packet_t dispatch;
    hsa_barrier_and_packet_t barrier;
    hsa_amd_barrier_value_packet_t barrier_value;
};

static int64_t signal_value(u32 gpu, hsa_signal_t handle) {
    const amd_signal_t *signal = gpu_readable(gpu, handle.handle, sizeof *signal);
    return LOAD(&signal->value);
}

static void complete(u32 gpu, hsa_signal_t handle, u64 started_at) {
    amd_signal_t *signal = gpu_writable(gpu, handle.handle, sizeof *signal);
    /* The runtime may reuse the signal as soon as its value falls, so these are read first. */
    bool interrupts = signal->event_mailbox_ptr;
    u32 event = signal->event_id;
    signal->start_ts = started_at;
    signal->end_ts = gpu_ticks();
    __atomic_fetch_sub(&signal->value, 1, __ATOMIC_SEQ_CST);
    if (interrupts)
        event_set(event);
}

static enum progress run_dispatch(struct queue *queue, const hsa_kernel_dispatch_packet_t *packet) {
    if (!queue->current.kernel)
        queue->current.kernel = kernel_at(queue->gpu, packet->kernel_object);
    const struct kernel *kernel = queue->current.kernel;

    struct launch launch = {
        .gpu = queue->gpu,
        .arguments = gpu_readable(queue->gpu, (u64)packet->kernarg_address, kernel->arguments_size),
        .threads = {packet->workgroup_size_x, packet->workgroup_size_y, packet->workgroup_size_z},
        .rounds_done = &queue->current.rounds_done,
    };
    /* The packet gives the grid in threads, and its last block may be partly filled. */
    const u64 grid[] = {packet->grid_size_x, packet->grid_size_y, packet->grid_size_z};
    for (size_t axis = 0; axis < LENGTH(grid); axis++) {
        if (!grid[axis] || !launch.threads[axis])
            die("a launch of %s has no threads", kernel->name);
        launch.blocks[axis] = (grid[axis] + launch.threads[axis] - 1) / launch.threads[axis];
    }

    if (kernel->run(&launch) == WAITING)
        return WAITING;
    log_work(kernel->name);
    return FINISHED;
}

static enum progress run_barrier(u32 gpu, const hsa_barrier_and_packet_t *packet) {
    for (size_t i = 0; i < LENGTH(packet->dep_signal); i++)
        if (packet->dep_signal[i].handle && signal_value(gpu, packet->dep_signal[i]))
            return WAITING;
    log_work("AQL barrier");
    return FINISHED;
}

static bool holds(hsa_signal_condition32_t condition, int64_t value, int64_t wanted) {
    switch (condition) {
    case HSA_SIGNAL_CONDITION_EQ: return value == wanted;
    case HSA_SIGNAL_CONDITION_NE: return value != wanted;
    case HSA_SIGNAL_CONDITION_LT: return value < wanted;
    case HSA_SIGNAL_CONDITION_GTE: return value >= wanted;
    default: die("unknown condition %u in an AQL barrier", condition);
    }
}

static enum progress run_barrier_value(u32 gpu, const hsa_amd_barrier_value_packet_t *packet) {
    if (packet->signal.handle) {
        int64_t value = signal_value(gpu, packet->signal) & packet->mask;
        if (!holds(packet->cond, value, packet->value))
            return WAITING;
    }
    log_work("AQL barrier on a value");
    return FINISHED;
}

static enum progress run_vendor_packet(u32 gpu, const union packet *packet) {
    switch (packet->vendor.AmdFormat) {
    case HSA_AMD_PACKET_TYPE_BARRIER_VALUE: return run_barrier_value(gpu, &packet->barrier_value);
    case AMD_PACKET_TYPE_PM4:
        log_work("AQL cache flush");
        return FINISHED;
    default: die("unknown format %u of a vendor's AQL packet", packet->vendor.AmdFormat);
    }
}

static enum progress run(struct queue *queue, u8 type, const union packet *packet) {
    switch (type) {
    case HSA_PACKET_TYPE_KERNEL_DISPATCH: return run_dispatch(queue, &packet->dispatch);
    case HSA_PACKET_TYPE_BARRIER_AND: return run_barrier(queue->gpu, &packet->barrier);
    case HSA_PACKET_TYPE_VENDOR_SPECIFIC: return run_vendor_packet(queue->gpu, packet);
    default: die("unknown type %u of AQL packet", type);
    }
}

enum progress aql_run_packet(struct queue *queue) {
    u64 index = *queue->read_position;
    if (index >= LOAD(queue->write_position))
        return WAITING;
    union packet *packet = (void *)(queue->ring + index * sizeof *packet % queue->ring_size);
    /* The runtime claims a slot first, and writes the packet's header last. */
    u8 type = LOAD(&packet->header) >> HSA_PACKET_HEADER_TYPE;
    if (type == HSA_PACKET_TYPE_INVALID)
        return WAITING;

    if (!queue->current.started_at)
        queue->current.started_at = gpu_ticks();
    if (run(queue, type, packet) == WAITING)
        return WAITING;

    hsa_signal_t completion = packet->dispatch.completion_signal;
    STORE(&packet->header, HSA_PACKET_TYPE_INVALID);
    STORE(queue->read_position, index + 1);
    if (completion.handle)
        complete(queue->gpu, completion, queue->current.started_at);
    queue->current = (struct running_packet){0};
    return FINISHED;
}
