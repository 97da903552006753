/* The parts of KFD's interface that are newer than Linux 6.1's <linux/kfd_ioctl.h>. */
#pragma once

#include <stdint.h>

enum {
    IOCTL_EXPORT_DMABUF = 0x24,
    IOCTL_RUNTIME_ENABLE = 0x25,
    IOCTL_AIS = 0x87,
};

struct export_dmabuf_args {
    uint64_t handle;
    uint32_t flags;
    uint32_t descriptor;
};

struct runtime_enable_args {
    uint64_t debug_address;
    uint32_t mode;
    uint32_t capabilities;
};

/* This is one entry in the list of a wait. */
struct awaited_event {
    /* For a signal event, this is the age that the caller last saw, or zero. */
    uint64_t age;
    uint64_t unused[4];
    uint32_t id;
    uint32_t padding;
};

enum { AIS_READ = 1, AIS_WRITE = 2 };

/* The answer overwrites the request. */
union ais_args {
    struct {
        uint64_t handle;
        uint64_t buffer_offset;
        int64_t file_offset;
        uint64_t size;
        uint32_t operation;
        int32_t descriptor;
    } request;
    struct {
        uint64_t transferred;
        int32_t status;
    } answer;
};
