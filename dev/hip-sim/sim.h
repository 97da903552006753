/* A stand-in for AMD's kernel driver (KFD) and for the GPUs behind it. With it in LD_PRELOAD, AMD's
 * unmodified HIP and HSA libraries run on a machine that has no GPU. docs/testing.md says how to
 * use it.
 *
 * It runs no GPU instructions. It carries out AQL and SDMA packets, and imitates the kernels that
 * it knows by name. Anything else, and any access that a GPU may not make, ends the process.
 *
 * This header lists what each file offers to the others. A function that is given an ioctl's
 * arguments returns zero or an errno. */
#pragma once

#include <linux/kfd_ioctl.h>
#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef uint8_t u8;
typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;

/* This marks a function that takes the place of libc's or libdrm's. All others are hidden. */
#define EXPORT __attribute__((visibility("default")))

#define LOAD(pointer) __atomic_load_n(pointer, __ATOMIC_ACQUIRE)
#define STORE(pointer, value) __atomic_store_n(pointer, value, __ATOMIC_RELEASE)
#define LENGTH(array) (sizeof(array) / sizeof(*(array)))
#define MIN(a, b) ((a) < (b) ? (a) : (b))

enum {
    PAGE = 4096,
    MAX_GPUS = 8,
    /* The simulator numbers its GPUs from zero. KFD and DRM number them from these. */
    FIRST_GPU_ID = 0x1000,
    FIRST_RENDER_MINOR = 128,
    /* Each GPU has this many bytes of doorbells. */
    DOORBELLS_SIZE = 2 * PAGE,
};

/* Each GPU's memory. Only the pages that are touched take up the host's. */
#define VRAM_SIZE (16ull << 30)

/* options.c reads the HIPFILE_SIM_* variables. */

enum ais_support { AIS_WORKS, AIS_UNANNOUNCED, AIS_NO_ROUTE, AIS_ABSENT, AIS_ABSENT_OLD_KERNEL };
enum log_level { LOG_NOTHING, LOG_COUNTS, LOG_TRACE };

struct options {
    /* This is in KFD's form, in which gfx90a is 90010. */
    u32 gfx_version;
    u32 gpus;
    bool small_bar;
    bool svm;
    bool broken_copy;
    enum ais_support ais;
    enum log_level log;
};

const struct options *options(void);

/* log.c writes to standard error. */

_Noreturn void die(const char *format, ...) __attribute__((format(printf, 1, 2)));
/* Counts one piece of work. The name must outlive the process. */
void log_work(const char *name);

/* clock.c keeps the GPUs' time. */

enum { GPU_CLOCK_HZ = 100 * 1000 * 1000 };
u64 gpu_ticks(void);
int clock_counters(struct kfd_ioctl_get_clock_counters_args *args);

/* topology.c describes the machine as KFD does in sysfs. */

/* Returns a folder that stands for KFD's `topology` folder. */
const char *topology_folder(void);

/* device.c has the file behind every device node, which holds all of the GPUs' memory. */

/* Opens the device. The tag says what the descriptor stands for, and device_tag gives it back. */
int device_open(u64 tag);
u64 device_tag(int descriptor);
bool is_device(int descriptor);
/* This is true in the child of a fork, which may not use its parent's GPUs. */
bool device_is_inherited(void);
/* Sets zeroed bytes aside, and gives their offset in the file. It fails if the file is used up. */
bool device_reserve(u64 size, u64 *offset);
void device_discard(u64 offset, u64 size);
u8 *device_bytes(u64 offset);

/* ioctl.c hands each request to the file whose job it is. */

int driver_ioctl(u32 number, void *args);

/* This guards all buffers, page tables and queues, and is held while a packet runs. The ioctls
 * of events.c and ais.c are called without it, and all others with it. */
extern pthread_mutex_t driver_lock;

/* buffers.c allocates memory. */

struct buffer {
    u8 *bytes;
    u64 size;
    /* The GPUs see the buffer here once it is mapped. This is zero for hipMemCreate's memory. */
    u64 address;
    /* This is the buffer's place in the device's file, unless it is the program's own memory. */
    u64 file_offset;
    /* These are KFD_IOC_ALLOC_MEM_FLAGS_*. */
    u32 flags;
    u32 gpu;
    /* This has a bit for each GPU whose page table holds the buffer. */
    u32 mapped_gpus;
    u32 references;
};

struct buffer *buffer_of_handle(u64 handle);
void buffer_retain(struct buffer *buffer);
void buffer_release(struct buffer *buffer);
int buffer_allocate(struct kfd_ioctl_alloc_memory_of_gpu_args *args);
int buffer_free(struct kfd_ioctl_free_memory_of_gpu_args *args);
int buffer_map(struct kfd_ioctl_map_memory_to_gpu_args *args);
int buffer_unmap(struct kfd_ioctl_unmap_memory_from_gpu_args *args);
int vram_available(struct kfd_ioctl_get_available_memory_args *args);

/* page_table.c records what each GPU may touch. */

struct mapping {
    u64 address;
    u64 size;
    u8 *bytes;
    bool writable;
    /* A GPU that polls this memory sees the CPU's writes. */
    bool coherent;
};

int page_table_insert(u32 gpu, struct mapping mapping);
/* Removes the mapping that starts at this address, if there is one. */
void page_table_remove(u32 gpu, u64 address);
/* Returns the mapping that holds this address, or one whose size is zero. */
struct mapping page_table_find(u32 gpu, u64 address);
int page_table_share(struct kfd_ioctl_svm_args *args);

/* access.c makes a GPU's reads and writes. Each ends the process if the page table forbids it. */

/* These two return the bytes themselves, which must lie within one mapping. */
const void *gpu_readable(u32 gpu, u64 address, u64 size);
void *gpu_writable(u32 gpu, u64 address, u64 size);
/* These two may cross from a mapping into its neighbour. */
void gpu_copy(u32 gpu, u64 to, u64 from, u64 size);
void gpu_fill(u32 gpu, u64 to, u64 size, const void *pattern, u64 pattern_size);

/* events.c lets the runtime's threads sleep until a GPU interrupts them. */

int event_create(struct kfd_ioctl_create_event_args *args);
int event_destroy(u32 id);
int event_set(u32 id);
int event_reset(u32 id);
int event_wait(struct kfd_ioctl_wait_events_args *args);

/* queues.c runs the queues, through aql.c and sdma.c. */

enum progress { WAITING, FINISHED };

/* This is the state of an AQL packet that takes several turns. */
struct running_packet {
    u64 started_at;
    const struct kernel *kernel;
    u64 rounds_done;
};

struct queue {
    bool live;
    u32 gpu;
    enum progress (*run_packet)(struct queue *queue);
    u8 *ring;
    u64 ring_size;
    /* These count packets in an AQL queue, and bytes in an SDMA queue. */
    u64 *read_position;
    const u64 *write_position;
    const u64 *doorbell;
    struct running_packet current;
};

int queue_create(struct kfd_ioctl_create_queue_args *args);
int queue_destroy(struct kfd_ioctl_destroy_queue_args *args);
enum progress aql_run_packet(struct queue *queue);
enum progress sdma_run_packet(struct queue *queue);

/* code_objects.c tells which kernel a launch names. */

const struct kernel *kernel_at(u32 gpu, u64 descriptor);

/* kernels_rocm.c and kernels_hipfile.c imitate kernels. */

struct launch {
    u32 gpu;
    const void *arguments;
    u32 blocks[3];
    u32 threads[3];
    /* A kernel that returns WAITING is run again, and finds this as it left it. */
    u64 *rounds_done;
};

struct kernel {
    const char *name;
    size_t arguments_size;
    enum progress (*run)(const struct launch *launch);
};

/* Each list ends with an entry that has no name. */
extern const struct kernel rocm_kernels[];
extern const struct kernel hipfile_kernels[];

/* ais.c moves bytes between a file and VRAM, as AMD Infinity Storage does. */

union ais_args;
int ais_transfer(union ais_args *args);
