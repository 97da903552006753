/* Copies many small ranges between pinned memory and device memory in one launch.
 * `cargo xtask kernels` turns this into copy.ptx for NVIDIA and copy.hipfb for AMD.
 * src/device/table.rs has the same layout. */

typedef unsigned int u32;
typedef unsigned long long u64;
typedef u32 wide __attribute__((ext_vector_type(4)));

#define GLOBAL __attribute__((address_space(1)))

#if defined(__NVPTX__)
#define KERNEL __attribute__((nvptx_kernel))
#define BLOCK_X __nvvm_read_ptx_sreg_ctaid_x()
#define BLOCK_Y __nvvm_read_ptx_sreg_ctaid_y()
#define BLOCKS_IN_Y __nvvm_read_ptx_sreg_nctaid_y()
#define THREAD __nvvm_read_ptx_sreg_tid_x()
#define THREADS __nvvm_read_ptx_sreg_ntid_x()
#elif defined(__AMDGCN__)
/* The start of an HSA dispatch packet. The sizes are read from there because the builtins for them
 * add 256 bytes of hidden arguments, for which the table leaves no room. */
struct dispatch {
    unsigned short header, setup, block_size[3], reserved;
    u32 threads_in_grid[3];
};
#define CONSTANT __attribute__((address_space(4)))
#define DISPATCH ((CONSTANT struct dispatch *)__builtin_amdgcn_dispatch_ptr())
#define KERNEL __attribute__((amdgpu_kernel))
#define BLOCK_X __builtin_amdgcn_workgroup_id_x()
#define BLOCK_Y __builtin_amdgcn_workgroup_id_y()
/* A block is one thread deep, so the grid has as many blocks in y as threads. */
#define BLOCKS_IN_Y DISPATCH->threads_in_grid[1]
#define THREAD __builtin_amdgcn_workitem_id_x()
#define THREADS DISPATCH->block_size[0]
#endif

struct table {
    u64 block;
    u64 to_device;
    u64 late;
    struct {
        u64 address;
        u32 staged_at;
        u32 len;
    } rows[254];
};

/* Copies the units of `type` from byte `done` on, and moves `done` past them. */
#define COPY_AS(type, count)                                                     \
    for (u32 unit = first; unit < (count); unit += step)                         \
        ((GLOBAL type *)(to + done))[unit] = ((GLOBAL type *)(from + done))[unit]; \
    done += (count) * sizeof(type);

/* The grid's x picks the row, and the threads of its y share that row. */
void KERNEL hipfile_copy(const struct table table) {
    u32 row = BLOCK_X;
    u32 threads = THREADS;
    u32 first = BLOCK_Y * threads + THREAD;
    u32 step = BLOCKS_IN_Y * threads;

    u64 staged = table.block + table.rows[row].staged_at, device = table.rows[row].address;
    u32 len = table.rows[row].len, done = 0;
    if (table.late) {
        GLOBAL volatile u64 *late = (GLOBAL volatile u64 *)table.late;
        u64 end = late[1], left = end > device ? end - device : 0;
        len = left < len ? left : len;
        device += late[0];
    }
    u64 to = table.to_device ? device : staged, from = table.to_device ? staged : device;

    u32 width = (to ^ from) % 16 == 0 ? 16 : (to ^ from) % 4 == 0 ? 4 : 1;
    u32 head = -(u32)to & (width - 1);
    head = head < len ? head : len;
    u32 units = (len - head) / width;
    COPY_AS(char, head)
    if (width == 16) {
        COPY_AS(wide, units)
    } else if (width == 4) {
        COPY_AS(u32, units)
    }
    u32 tail = len - done;
    COPY_AS(char, tail)
}
