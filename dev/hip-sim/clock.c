/* The GPUs' clock, which is the host's at a lower rate. */
#include "sim.h"

#include <time.h>

enum { NANOSECONDS_PER_SECOND = 1000 * 1000 * 1000 };

static u64 nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC_RAW, &now);
    return (u64)now.tv_sec * NANOSECONDS_PER_SECOND + now.tv_nsec;
}

u64 gpu_ticks(void) {
    return nanoseconds() / (NANOSECONDS_PER_SECOND / GPU_CLOCK_HZ);
}

int clock_counters(struct kfd_ioctl_get_clock_counters_args *args) {
    args->gpu_clock_counter = gpu_ticks();
    args->cpu_clock_counter = nanoseconds();
    args->system_clock_counter = args->cpu_clock_counter;
    args->system_clock_freq = NANOSECONDS_PER_SECOND;
    return 0;
}
