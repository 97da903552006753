/* What lets one source be built for NVIDIA, for AMD and for the host. The test double and the
 * simulator build it for the host, where they define LOAD_FROM and STORE_TO. */
#pragma once

#define THREADS 256

typedef unsigned int word;
typedef unsigned long long address;

#if defined(__NVPTX__)
#define KERNEL __attribute__((nvptx_kernel))
#define BLOCK_NUMBER __nvvm_read_ptx_sreg_ctaid_x()
#define THREAD __nvvm_read_ptx_sreg_tid_x()
#define BARRIER() __syncthreads()
#elif defined(__AMDGCN__)
#define KERNEL __attribute__((amdgpu_kernel, amdgpu_flat_work_group_size(THREADS, THREADS)))
#define BLOCK_NUMBER __builtin_amdgcn_workgroup_id_x()
#define THREAD __builtin_amdgcn_workitem_id_x()
#define BARRIER()                                          \
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup"); \
    __builtin_amdgcn_s_barrier();                          \
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup")
#endif

#ifdef KERNEL
#define SHARED static __attribute__((address_space(3), loader_uninitialized))
#define LOAD_FROM(type, at) (*(__attribute__((address_space(1))) const type *)(at))
#define STORE_TO(type, at) (*(__attribute__((address_space(1))) type *)(at))
#define EACH_THREAD(thread) for (word thread = THREAD, once = 1; once; once = 0)
#define ADD_SHARED(place, value) __atomic_fetch_add(&(place), value, __ATOMIC_RELAXED)
#else
#define SHARED static _Thread_local
#define EACH_THREAD(thread) for (word thread = 0; thread < THREADS; thread++)
#define BARRIER()
#define ADD_SHARED(place, value) ((place) += (value))
#endif

#define INLINE static inline __attribute__((always_inline))
