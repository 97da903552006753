/* The file behind /dev/kfd, the render nodes and exported buffers.
 *
 * It is one sparse file in memory, which holds the doorbells and then every buffer. So the
 * runtime's mmap of a device node works with no help. */
#include "sim.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

/* No offset is used twice, so this bounds all that a process allocates in its life. */
#define FILE_SIZE (1ull << 42)

static int file;
static struct stat identity;
static u8 *contents;
static u64 next_offset = MAX_GPUS * DOORBELLS_SIZE;

/* This is the process that opened the device first, or zero. The above are set before it. */
static pid_t owner;

static void create_file(void) {
    file = memfd_create("simulated-gpu", MFD_CLOEXEC);
    if (file < 0 || ftruncate(file, FILE_SIZE) || fstat(file, &identity))
        die("cannot create the GPUs' memory: %s", strerror(errno));
    contents = mmap(NULL, FILE_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, file, 0);
    if (contents == MAP_FAILED)
        die("cannot map the GPUs' memory: %s", strerror(errno));
    madvise(contents, FILE_SIZE, MADV_DONTDUMP);
    madvise(contents, FILE_SIZE, MADV_DONTFORK);
    STORE(&owner, getpid());
}

/* Nobody reads or writes a device node, so the descriptor's position is free to hold the tag. */
int device_open(u64 tag) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, create_file);

    /* A duplicate would share its position, so the file is opened anew. */
    char path[64];
    snprintf(path, sizeof path, "/proc/self/fd/%d", file);
    int descriptor = openat(AT_FDCWD, path, O_RDWR | O_CLOEXEC);
    if (descriptor >= 0)
        lseek(descriptor, tag, SEEK_SET);
    return descriptor;
}

u64 device_tag(int descriptor) {
    return lseek(descriptor, 0, SEEK_CUR);
}

bool is_device(int descriptor) {
    struct stat status;
    if (!LOAD(&owner) || fstat(descriptor, &status))
        return false;
    return status.st_dev == identity.st_dev && status.st_ino == identity.st_ino;
}

bool device_is_inherited(void) {
    pid_t first = LOAD(&owner);
    return first && first != getpid();
}

bool device_reserve(u64 size, u64 *offset) {
    if (size > FILE_SIZE - next_offset)
        return false;
    *offset = next_offset;
    next_offset += (size + PAGE - 1) / PAGE * PAGE;
    return true;
}

void device_discard(u64 offset, u64 size) {
    fallocate(file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, size);
}

u8 *device_bytes(u64 offset) {
    return contents + offset;
}
