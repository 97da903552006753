/* The kernels of the examples and the tests: one source for NVIDIA, AMD and the host device.
 * `cargo xtask kernels` builds the first two, and mod.rs builds the last when it is needed. */

typedef unsigned int u32;
typedef unsigned long long u64;

#if defined(__NVPTX__)
#define KERNEL(name) void __attribute__((nvptx_kernel)) name(const struct name a)
#define FIRST ((u64)__nvvm_read_ptx_sreg_ctaid_x() * __nvvm_read_ptx_sreg_ntid_x() + __nvvm_read_ptx_sreg_tid_x())
#define STEP ((u64)__nvvm_read_ptx_sreg_nctaid_x() * __nvvm_read_ptx_sreg_ntid_x())
#define AT(address) ((u32 *)(address))
#elif defined(__AMDGCN__)
#define KERNEL(name) void __attribute__((amdgpu_kernel)) name(const struct name a)
#define FIRST ((u64)__builtin_amdgcn_workgroup_id_x() * __builtin_amdgcn_workgroup_size_x() + __builtin_amdgcn_workitem_id_x())
#define STEP ((u64)__builtin_amdgcn_grid_size_x())
#define AT(address) ((u32 *)(address))
#else
#define KERNEL(name)                                        \
    static void name##_body(const struct name a);           \
    void name(const u32 *shape, const struct name *packed) { \
        (void)shape;                                        \
        name##_body(*packed);                               \
    }                                                       \
    static void name##_body(const struct name a)
#define FIRST 0
#define STEP 1
/* The HIP test double sets a high bit in its device addresses, so that other code faults. */
#define AT(address) ((u32 *)((address) & ~(1ull << 54)))
#endif

#define FOR_EACH(i, count) for (u64 i = FIRST; i < (count); i += STEP)

struct add {
    u64 sum, left, right, count;
};

KERNEL(add) {
    FOR_EACH(i, a.count) AT(a.sum)[i] = AT(a.left)[i] + AT(a.right)[i];
}

/* The arguments' sizes differ, so that wrong packing shows. */
struct affine {
    unsigned char shift;
    u64 values;
    u32 factor;
    u64 count;
};

KERNEL(affine) {
    FOR_EACH(i, a.count) AT(a.values)[i] = AT(a.values)[i] * a.factor + a.shift;
}

/* Takes a time in proportion to `rounds`. */
struct stir {
    u64 values, count, rounds;
};

KERNEL(stir) {
    FOR_EACH(i, a.count) {
        u32 value = AT(a.values)[i];
        for (u32 round = 0; round < a.rounds; round++)
            value = (value ^ (value >> 15)) * 0x2c1b3c6du + 1;
        AT(a.values)[i] = value;
    }
}
