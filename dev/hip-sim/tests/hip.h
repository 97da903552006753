/* The HIP calls that the test makes. conda-forge's runtime comes with no HIP headers. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum {
    COPY_BY_ADDRESS = 4,
    ERROR_NO_BINARY_FOR_GPU = 209,
    LOCATION_DEVICE = 1,
    ALLOCATION_PINNED = 1,
    ACCESS_READ_WRITE = 3,
};
#define LAUNCH_BUFFER ((void *)1)
#define LAUNCH_BUFFER_SIZE ((void *)2)
#define LAUNCH_END ((void *)3)

struct location {
    int type, device;
};
struct allocation_properties {
    int type, handle_type;
    struct location location;
    void *unused[2];
};
struct access_description {
    struct location location;
    int flags;
};

int hipSetDevice(int device);
int hipDeviceSynchronize(void);
int hipMalloc(char **memory, size_t size);
int hipMallocAsync(char **memory, size_t size, void *stream);
int hipFree(void *memory);
int hipFreeAsync(void *memory, void *stream);
int hipHostRegister(void *memory, size_t size, unsigned flags);
int hipHostUnregister(void *memory);
int hipHostGetDevicePointer(char **view, void *memory, unsigned flags);
int hipMemcpy(void *to, const void *from, size_t size, int kind);
int hipMemAddressReserve(char **range, size_t size, size_t alignment, void *hint, uint64_t flags);
int hipMemCreate(void **handle, size_t size, const struct allocation_properties *, uint64_t flags);
int hipMemMap(void *address, size_t size, size_t offset, void *handle, uint64_t flags);
int hipMemSetAccess(void *address, size_t size, const struct access_description *, size_t count);
int hipMemUnmap(void *address, size_t size);
int hipModuleLoadData(void **module, const void *image);
int hipModuleGetFunction(void **function, void *module, const char *name);
int hipModuleLaunchKernel(void *function, unsigned blocks_x, unsigned blocks_y, unsigned blocks_z,
                          unsigned threads_x, unsigned threads_y, unsigned threads_z,
                          unsigned shared_size, void *stream, void **arguments, void **extra);
