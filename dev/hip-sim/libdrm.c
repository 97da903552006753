/* Takes the place of the libdrm functions that the runtime calls. It uses them to learn about a
 * GPU, and for hipMemMap, which maps an exported buffer at an address of the program's choice. */
#include "sim.h"

#include <amdgpu.h>
#include <amdgpu_drm.h>
#include <errno.h>
#include <stdlib.h>
#include <unistd.h>
#include <xf86drm.h>

enum { DRM_MAJOR_VERSION = 3, DRM_MINOR_VERSION = 57 };

/* libdrm leaves these two types opaque. */
struct amdgpu_device {
    u32 gpu;
    int descriptor;
};

struct amdgpu_bo {
    u32 gpu;
    struct buffer *buffer;
};

EXPORT int drmOpenRender(int minor) {
    return device_open(minor - FIRST_RENDER_MINOR);
}

EXPORT int drmClose(int descriptor) {
    return close(descriptor);
}

EXPORT int amdgpu_device_initialize(int descriptor, u32 *major, u32 *minor,
                                    amdgpu_device_handle *result) {
    struct amdgpu_device *device = malloc(sizeof *device);
    if (!device)
        return -ENOMEM;
    device->gpu = device_tag(descriptor);
    device->descriptor = device_open(device->gpu);
    *major = DRM_MAJOR_VERSION;
    *minor = DRM_MINOR_VERSION;
    *result = device;
    return 0;
}

EXPORT int amdgpu_device_deinitialize(amdgpu_device_handle device) {
    close(device->descriptor);
    free(device);
    return 0;
}

EXPORT int amdgpu_device_get_fd(amdgpu_device_handle device) {
    return device->descriptor;
}

EXPORT const char *amdgpu_get_marketing_name(amdgpu_device_handle device) {
    (void)device;
    return "Simulated AMD GPU";
}

EXPORT int amdgpu_query_gpu_info(amdgpu_device_handle device, struct amdgpu_gpu_info *info) {
    (void)device;
    *info = (struct amdgpu_gpu_info){
        .family_id = AMDGPU_FAMILY_AI,
        .gpu_counter_freq = GPU_CLOCK_HZ / 1000,
    };
    return 0;
}

EXPORT int amdgpu_bo_import(amdgpu_device_handle device, enum amdgpu_bo_handle_type type,
                            u32 descriptor, struct amdgpu_bo_import_result *result) {
    if (device_is_inherited() || type != amdgpu_bo_handle_type_dma_buf_fd || !is_device(descriptor))
        return -EINVAL;
    struct amdgpu_bo *imported = malloc(sizeof *imported);
    if (!imported)
        return -ENOMEM;
    imported->gpu = device->gpu;
    imported->buffer = buffer_of_handle(device_tag(descriptor));

    pthread_mutex_lock(&driver_lock);
    buffer_retain(imported->buffer);
    pthread_mutex_unlock(&driver_lock);

    result->buf_handle = imported;
    result->alloc_size = imported->buffer->size;
    return 0;
}

EXPORT int amdgpu_bo_free(amdgpu_bo_handle imported) {
    if (device_is_inherited())
        return -EINVAL;
    pthread_mutex_lock(&driver_lock);
    buffer_release(imported->buffer);
    pthread_mutex_unlock(&driver_lock);
    free(imported);
    return 0;
}

/* The runtime wants this handle only to ask for the buffer's offset, so it is that, in pages. */
EXPORT int amdgpu_bo_export(amdgpu_bo_handle imported, enum amdgpu_bo_handle_type type,
                            u32 *handle) {
    if (type != amdgpu_bo_handle_type_kms)
        return -EINVAL;
    *handle = imported->buffer->file_offset / PAGE;
    return 0;
}

EXPORT int drmCommandWriteRead(int descriptor, unsigned long command, void *args,
                               unsigned long size) {
    union drm_amdgpu_gem_mmap *request = args;
    if (!is_device(descriptor) || command != DRM_AMDGPU_GEM_MMAP || size != sizeof *request)
        return -EINVAL;
    u64 page = request->in.handle;
    request->out.addr_ptr = page * PAGE;
    return 0;
}

/* libdrm ignores the flags, and maps everything for reading and writing. */
EXPORT int amdgpu_bo_va_op(amdgpu_bo_handle imported, u64 offset, u64 size, u64 address, u64 flags,
                           u32 operation) {
    (void)flags;
    const struct buffer *buffer = imported->buffer;
    if (device_is_inherited() || offset > buffer->size || size > buffer->size - offset)
        return -EINVAL;
    struct mapping mapping = {
        .address = address,
        .size = size,
        .bytes = buffer->bytes + offset,
        .writable = true,
        .coherent = buffer->flags & KFD_IOC_ALLOC_MEM_FLAGS_COHERENT,
    };

    int error = 0;
    pthread_mutex_lock(&driver_lock);
    if (operation == AMDGPU_VA_OP_MAP)
        error = page_table_insert(imported->gpu, mapping);
    else if (operation == AMDGPU_VA_OP_UNMAP)
        page_table_remove(imported->gpu, address);
    else
        error = EINVAL;
    pthread_mutex_unlock(&driver_lock);
    return -error;
}
