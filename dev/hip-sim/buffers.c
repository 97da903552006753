/* Allocates VRAM and pinned memory, and maps it to GPUs. No GPU may touch a buffer before that. */
#include "sim.h"

#include <errno.h>
#include <stdlib.h>

static u64 vram_used[MAX_GPUS];

static bool is_vram(const struct buffer *buffer) {
    return buffer->flags & KFD_IOC_ALLOC_MEM_FLAGS_VRAM;
}

static bool is_program_memory(const struct buffer *buffer) {
    return buffer->flags & KFD_IOC_ALLOC_MEM_FLAGS_USERPTR;
}

/* A handle is the buffer's address in the simulator. Only AMD's runtime ever holds one. */
struct buffer *buffer_of_handle(u64 handle) {
    return (struct buffer *)handle;
}

void buffer_retain(struct buffer *buffer) {
    buffer->references++;
}

void buffer_release(struct buffer *buffer) {
    if (--buffer->references)
        return;
    if (!is_program_memory(buffer))
        device_discard(buffer->file_offset, buffer->size);
    if (is_vram(buffer))
        vram_used[buffer->gpu] -= buffer->size;
    free(buffer);
}

int buffer_allocate(struct kfd_ioctl_alloc_memory_of_gpu_args *args) {
    struct buffer buffer = {
        .size = args->size,
        .address = args->va_addr,
        .flags = args->flags,
        .gpu = args->gpu_id - FIRST_GPU_ID,
        .references = 1,
    };
    if (buffer.gpu >= options()->gpus || !buffer.size)
        return EINVAL;
    if (is_vram(&buffer) && buffer.size > VRAM_SIZE - vram_used[buffer.gpu])
        return ENOMEM;

    if (is_program_memory(&buffer)) {
        /* For such memory, this field brings its address in the program. */
        buffer.bytes = (u8 *)args->mmap_offset;
    } else {
        if (!device_reserve(buffer.size, &buffer.file_offset))
            return ENOMEM;
        buffer.bytes = device_bytes(buffer.file_offset);
        args->mmap_offset = buffer.file_offset;
    }

    struct buffer *kept = malloc(sizeof buffer);
    if (!kept)
        return ENOMEM;
    *kept = buffer;
    if (is_vram(kept))
        vram_used[kept->gpu] += kept->size;
    args->handle = (u64)kept;
    return 0;
}

static bool is_mapped(const struct buffer *buffer, u32 gpu) {
    return buffer->mapped_gpus >> gpu & 1;
}

static int map(struct buffer *buffer, u32 gpu) {
    if (gpu >= options()->gpus || !buffer->address)
        return EINVAL;
    if (is_mapped(buffer, gpu))
        return 0;
    struct mapping mapping = {
        .address = buffer->address,
        .size = buffer->size,
        .bytes = buffer->bytes,
        .writable = buffer->flags & KFD_IOC_ALLOC_MEM_FLAGS_WRITABLE,
        .coherent = buffer->flags & KFD_IOC_ALLOC_MEM_FLAGS_COHERENT,
    };
    int error = page_table_insert(gpu, mapping);
    if (!error)
        buffer->mapped_gpus |= 1u << gpu;
    return error;
}

static void unmap(struct buffer *buffer, u32 gpu) {
    if (gpu >= options()->gpus || !is_mapped(buffer, gpu))
        return;
    page_table_remove(gpu, buffer->address);
    buffer->mapped_gpus &= ~(1u << gpu);
}

int buffer_map(struct kfd_ioctl_map_memory_to_gpu_args *args) {
    struct buffer *buffer = buffer_of_handle(args->handle);
    if (!buffer)
        return EINVAL;
    const u32 *gpu_ids = (const u32 *)args->device_ids_array_ptr;
    for (; args->n_success < args->n_devices; args->n_success++) {
        int error = map(buffer, gpu_ids[args->n_success] - FIRST_GPU_ID);
        if (error)
            return error;
    }
    return 0;
}

int buffer_unmap(struct kfd_ioctl_unmap_memory_from_gpu_args *args) {
    struct buffer *buffer = buffer_of_handle(args->handle);
    if (!buffer)
        return EINVAL;
    const u32 *gpu_ids = (const u32 *)args->device_ids_array_ptr;
    for (; args->n_success < args->n_devices; args->n_success++)
        unmap(buffer, gpu_ids[args->n_success] - FIRST_GPU_ID);
    return 0;
}

int buffer_free(struct kfd_ioctl_free_memory_of_gpu_args *args) {
    struct buffer *buffer = buffer_of_handle(args->handle);
    if (!buffer)
        return EINVAL;
    for (u32 gpu = 0; gpu < options()->gpus; gpu++)
        unmap(buffer, gpu);
    buffer_release(buffer);
    return 0;
}

int vram_available(struct kfd_ioctl_get_available_memory_args *args) {
    u32 gpu = args->gpu_id - FIRST_GPU_ID;
    if (gpu >= options()->gpus)
        return EINVAL;
    args->available = VRAM_SIZE - vram_used[gpu];
    return 0;
}
