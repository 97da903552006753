/* Hands each of KFD's requests to the file whose job it is, and answers the simple ones. */
#include "abi.h"
#include "sim.h"

#include <errno.h>

#define NUMBER(name) _IOC_NR(AMDKFD_IOC_##name)

/* The runtime offers hipMemMap from this version of the interface on. */
enum { KFD_MAJOR_VERSION = 1, KFD_MINOR_VERSION = 15 };

/* These are the address ranges that KFD gives to a process on GFX9 and later. */
#define LDS_BASE (1ull << 48)
#define SCRATCH_BASE (2ull << 48)
#define VIRTUAL_MEMORY_BASE (4ull * PAGE)
#define VIRTUAL_MEMORY_LIMIT ((1ull << 47) - 1)

pthread_mutex_t driver_lock = PTHREAD_MUTEX_INITIALIZER;

static int get_version(struct kfd_ioctl_get_version_args *args) {
    args->major_version = KFD_MAJOR_VERSION;
    args->minor_version = KFD_MINOR_VERSION;
    return 0;
}

static int get_apertures(struct kfd_ioctl_get_process_apertures_new_args *args) {
    struct kfd_process_device_apertures *list = (void *)args->kfd_process_device_apertures_ptr;
    u32 room = args->num_of_nodes;
    for (u32 gpu = 0; gpu < MIN(room, options()->gpus); gpu++) {
        list[gpu] = (struct kfd_process_device_apertures){
            .lds_base = LDS_BASE,
            .lds_limit = LDS_BASE + UINT32_MAX,
            .scratch_base = SCRATCH_BASE,
            .scratch_limit = SCRATCH_BASE + UINT32_MAX,
            .gpuvm_base = VIRTUAL_MEMORY_BASE,
            .gpuvm_limit = VIRTUAL_MEMORY_LIMIT,
            .gpu_id = FIRST_GPU_ID + gpu,
        };
    }
    args->num_of_nodes = options()->gpus;
    return 0;
}

static int get_tile_config(struct kfd_ioctl_get_tile_config_args *args) {
    args->num_tile_configs = 0;
    args->num_macro_tile_configs = 0;
    return 0;
}

/* The GPUs cannot retry after a page fault. A negative mode only asks which mode is in use. */
static int set_xnack_mode(struct kfd_ioctl_set_xnack_mode_args *args) {
    if (args->xnack_enabled > 0)
        return EPERM;
    args->xnack_enabled = 0;
    return 0;
}

static int enable_runtime(struct runtime_enable_args *args) {
    args->capabilities = 0;
    return 0;
}

static int export_buffer(struct export_dmabuf_args *args) {
    int descriptor = device_open(args->handle);
    if (descriptor < 0)
        return errno;
    args->descriptor = descriptor;
    return 0;
}

static int ioctl_under_lock(u32 number, void *args) {
    switch (number) {
    case NUMBER(GET_VERSION): return get_version(args);
    case NUMBER(GET_PROCESS_APERTURES_NEW): return get_apertures(args);
    case NUMBER(GET_TILE_CONFIG): return get_tile_config(args);
    case NUMBER(GET_CLOCK_COUNTERS): return clock_counters(args);
    case NUMBER(SET_XNACK_MODE): return set_xnack_mode(args);
    case IOCTL_RUNTIME_ENABLE: return enable_runtime(args);

    case NUMBER(AVAILABLE_MEMORY): return vram_available(args);
    case NUMBER(ALLOC_MEMORY_OF_GPU): return buffer_allocate(args);
    case NUMBER(FREE_MEMORY_OF_GPU): return buffer_free(args);
    case NUMBER(MAP_MEMORY_TO_GPU): return buffer_map(args);
    case NUMBER(UNMAP_MEMORY_FROM_GPU): return buffer_unmap(args);
    case IOCTL_EXPORT_DMABUF: return export_buffer(args);
    case NUMBER(SVM): return page_table_share(args);

    case NUMBER(CREATE_QUEUE): return queue_create(args);
    case NUMBER(DESTROY_QUEUE): return queue_destroy(args);

    /* These set up hardware that the simulator does not have. */
    case NUMBER(ACQUIRE_VM):
    case NUMBER(SET_MEMORY_POLICY):
    case NUMBER(SET_SCRATCH_BACKING_VA):
    case NUMBER(SET_TRAP_HANDLER):
    case NUMBER(SET_CU_MASK):
    case NUMBER(UPDATE_QUEUE): return 0;

    default:
        log_work("unknown ioctl");
        return ENOTTY;
    }
}

int driver_ioctl(u32 number, void *args) {
    /* These may sleep, or must not wait for a running packet. */
    switch (number) {
    case NUMBER(CREATE_EVENT): return event_create(args);
    case NUMBER(DESTROY_EVENT):
        return event_destroy(((struct kfd_ioctl_destroy_event_args *)args)->event_id);
    case NUMBER(SET_EVENT): return event_set(((struct kfd_ioctl_set_event_args *)args)->event_id);
    case NUMBER(RESET_EVENT):
        return event_reset(((struct kfd_ioctl_reset_event_args *)args)->event_id);
    case NUMBER(WAIT_EVENTS): return event_wait(args);
    case IOCTL_AIS: return ais_transfer(args);
    }

    pthread_mutex_lock(&driver_lock);
    int error = ioctl_under_lock(number, args);
    pthread_mutex_unlock(&driver_lock);
    return error;
}
