/* Takes the place of the libc functions through which a program reaches the driver.
 *
 * Every process that the command starts has these, compilers too. So a call that is not about the
 * driver goes straight on, and takes no lock. */
#include "sim.h"

#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define NEXT(function) ((__typeof__(&function))dlsym(RTLD_NEXT, #function))

/* On a 64-bit system, each function's "64" form is the same function. */
#define ALSO_AS_64(function) \
    __asm__(".globl " #function "64\n.set " #function "64, " #function)

enum { NOT_A_DEVICE = -1 };

/* Returns what follows the prefix, or NULL. */
static const char *after(const char *prefix, const char *path) {
    /* Rust probes for statx with a null path. libc declares that there is none, so the compiler
     * would drop a test of anything but a volatile copy. */
    const char *volatile given = path;
    if (!given || strncmp(path, prefix, strlen(prefix)))
        return NULL;
    return path + strlen(prefix);
}

/* Returns the GPU that a device node belongs to. /dev/kfd counts as the first one's. */
static int gpu_of_node(const char *path) {
    const char *rest = after("/dev/kfd", path);
    if (rest && !*rest)
        return 0;
    const char *minor = after("/dev/dri/renderD", path);
    if (!minor)
        return NOT_A_DEVICE;
    int gpu = atoi(minor) - FIRST_RENDER_MINOR;
    return gpu >= 0 && gpu < (int)options()->gpus ? gpu : NOT_A_DEVICE;
}

/* Returns the real file that stands for the path, which for most paths is the path itself. */
static const char *redirect(const char *path, char room[PATH_MAX]) {
    /* Like a GPU's node, this is a character device that the user may read and write. */
    if (gpu_of_node(path) != NOT_A_DEVICE)
        return "/dev/null";
    const char *rest = after("/sys/devices/virtual/kfd/kfd/topology", path);
    if (!rest)
        rest = after("/sys/class/kfd/kfd/topology", path);
    if (!rest)
        return path;
    snprintf(room, PATH_MAX, "%s%s", topology_folder(), rest);
    return room;
}
#define REDIRECT(path) redirect(path, (char[PATH_MAX]){0})

EXPORT int open(const char *path, int flags, ...) {
    int gpu = gpu_of_node(path);
    if (gpu != NOT_A_DEVICE)
        return device_open(gpu);

    mode_t mode = 0;
    if (flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE) {
        va_list rest;
        va_start(rest, flags);
        mode = va_arg(rest, mode_t);
        va_end(rest);
    }
    /* An allocator may open files as it starts, and dlsym allocates. So this does not use NEXT. */
    return openat(AT_FDCWD, REDIRECT(path), flags, mode);
}
ALSO_AS_64(open);

EXPORT FILE *fopen(const char *path, const char *mode) {
    return NEXT(fopen)(REDIRECT(path), mode);
}
ALSO_AS_64(fopen);

EXPORT DIR *opendir(const char *path) {
    return NEXT(opendir)(REDIRECT(path));
}

EXPORT int access(const char *path, int mode) {
    return faccessat(AT_FDCWD, REDIRECT(path), mode, 0);
}

EXPORT int stat(const char *path, struct stat *status) {
    return fstatat(AT_FDCWD, REDIRECT(path), status, 0);
}
ALSO_AS_64(stat);

EXPORT int statx(int folder, const char *path, int flags, unsigned mask, struct statx *status) {
    return syscall(SYS_statx, folder, REDIRECT(path), flags, mask, status);
}

EXPORT int ioctl(int descriptor, unsigned long request, ...) {
    va_list rest;
    va_start(rest, request);
    void *args = va_arg(rest, void *);
    va_end(rest);
    if (_IOC_TYPE(request) != AMDKFD_IOCTL_BASE || !is_device(descriptor))
        return syscall(SYS_ioctl, descriptor, request, args);

    /* KFD answers the same to a process that uses its parent's descriptor. */
    int error = device_is_inherited() ? EBADF : driver_ioctl(_IOC_NR(request), args);
    if (!error)
        return 0;
    errno = error;
    return -1;
}
