/* The few GPU calls that the test programs need, from whichever runtime is there: HIP, CUDA, or
 * none, in which case "device" memory is host memory and there are no streams. */

#include <dlfcn.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CHECK(condition)                                                        \
    do {                                                                        \
        if (!(condition)) {                                                     \
            fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #condition); \
            exit(1);                                                            \
        }                                                                       \
    } while (0)

#define OK(call) CHECK((call).err == hipFileSuccess)

static void *gpu_library;
static int gpu_is_hip;

/* Each function used takes at most five integers or pointers. */
static int gpu_call5(const char *name, size_t a, size_t b, size_t c, size_t d, size_t e) {
    int (*function)(size_t, size_t, size_t, size_t, size_t);
    *(void **)&function = dlsym(gpu_library, name);
    CHECK(function);
    return function(a, b, c, d, e);
}

static int gpu_call(const char *hip, const char *cuda, size_t a, size_t b, size_t c, size_t d) {
    return gpu_call5(gpu_is_hip ? hip : cuda, a, b, c, d, 0);
}

/* Looks on the library path, and then under ROCM_PATH. */
static void *gpu_open_hip(void) {
    const char *root = getenv("ROCM_PATH");
    char path[4096];
    void *library = dlopen("libamdhip64.so.7", RTLD_NOW);
    library = library ? library : dlopen("libamdhip64.so.6", RTLD_NOW);
    if (library || !root)
        return library;
    snprintf(path, sizeof path, "%s/lib/libamdhip64.so", root);
    return dlopen(path, RTLD_NOW);
}

/* Returns the runtime's name. */
static const char *gpu_open(void) {
    size_t context = 0;
    gpu_library = gpu_open_hip();
    gpu_is_hip = gpu_library != NULL;
    gpu_library = gpu_library ? gpu_library : dlopen("libcuda.so.1", RTLD_NOW);
    if (!gpu_library || gpu_call("hipInit", "cuInit", 0, 0, 0, 0) != 0) {
        /* A run that asks for a GPU must not pass without one. */
        const char *wanted = getenv("HIPFILE_RUNTIME");
        CHECK(!wanted || strcmp(wanted, "host") == 0);
        gpu_library = NULL;
        return "no GPU";
    }
    if (gpu_is_hip)
        return "hip";
    CHECK(gpu_call("", "cuDevicePrimaryCtxRetain", (size_t)&context, 0, 0, 0) == 0);
    CHECK(gpu_call("", "cuCtxSetCurrent", context, 0, 0, 0) == 0);
    return "cuda";
}

/* None is shipped for one of the simulator's cards. */
static inline int gpu_has_copy_kernel(void) {
    const char *simulated = getenv("HIPFILE_SIM_GFX");
    return !simulated || strcmp(simulated, "gfx906") != 0;
}

static void gpu_synchronize(void *stream) {
    CHECK(!gpu_library || gpu_call("hipStreamSynchronize", "cuStreamSynchronize", (size_t)stream, 0, 0, 0) == 0);
}

static void gpu_zero(void *memory, size_t size, void *stream) {
    if (gpu_library)
        CHECK(gpu_call("hipMemsetAsync", "cuMemsetD8Async", (size_t)memory, 0, size, (size_t)stream) == 0);
    else
        memset(memory, 0, size);
}

static void *gpu_alloc(size_t size) {
    void *memory = gpu_library ? NULL : aligned_alloc(4096, size);
    CHECK(memory || gpu_call("hipMalloc", "cuMemAlloc_v2", (size_t)&memory, size, 0, 0) == 0);
    return memory;
}

/* A stream that does not synchronise with the null one. A lower number is a higher priority. */
static inline void *gpu_stream_of_priority(int priority) {
    void *stream = NULL;
    CHECK(gpu_call("hipStreamCreateWithPriority", "cuStreamCreateWithPriority", (size_t)&stream, 1, priority, 0) == 0);
    return stream;
}

static inline void *gpu_stream(void) {
    return gpu_stream_of_priority(0);
}

static inline void gpu_call_host(void *stream, void (*function)(void *)) {
    CHECK(gpu_call("hipLaunchHostFunc", "cuLaunchHostFunc", (size_t)stream, (size_t)function, 0, 0) == 0);
}

static atomic_int gpu_is_held;

static inline void gpu_wait_for_release(void *unused) {
    (void)unused;
    while (gpu_is_held)
        usleep(1000);
}

/* Keeps the stream's later work from starting, until gpu_release. */
static inline void gpu_hold(void *stream) {
    gpu_is_held = 1;
    gpu_call_host(stream, gpu_wait_for_release);
}

static inline void gpu_release(void) {
    gpu_is_held = 0;
}

/* Bytes in which a misplaced range shows. */
static unsigned char *pattern(size_t size) {
    unsigned char *bytes = malloc(size);
    for (size_t i = 0; i < size; i++)
        bytes[i] = 1 + i % 251;
    return bytes;
}

static hipFileHandle_t register_fd(int fd) {
    hipFileHandle_t handle;
    hipFileDescr_t description = {.type = hipFileHandleTypeOpaqueFD, .handle.fd = fd};
    OK(hipFileHandleRegister(&handle, &description));
    return handle;
}
