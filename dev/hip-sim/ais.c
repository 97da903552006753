/* Moves bytes between a file and VRAM, as the driver's AMD Infinity Storage (AIS) request does.
 * There is no DMA here: it is pread or pwrite. Only ROCm 7.1 and later make this request. */
#include "abi.h"
#include "sim.h"

#include <errno.h>
#include <unistd.h>

static int check(const union ais_args *args, const struct buffer *buffer) {
    if (args->request.operation != AIS_READ && args->request.operation != AIS_WRITE)
        return EINVAL;
    /* Memory from hipMemMap comes with no handle. */
    if (!buffer || !(buffer->flags & KFD_IOC_ALLOC_MEM_FLAGS_VRAM))
        return EINVAL;
    u64 offset = args->request.buffer_offset;
    if (offset > buffer->size || args->request.size > buffer->size - offset)
        return EINVAL;
    return options()->ais == AIS_NO_ROUTE ? ENODEV : 0;
}

/* A read ends early, and with no error, at the end of the file. */
static int move_bytes(const union ais_args *args, const struct buffer *buffer, u64 *done) {
    int file = args->request.descriptor;
    bool reads = args->request.operation == AIS_READ;
    while (*done < args->request.size) {
        u8 *bytes = buffer->bytes + args->request.buffer_offset + *done;
        u64 left = args->request.size - *done;
        off_t position = args->request.file_offset + *done;
        ssize_t moved =
            reads ? pread(file, bytes, left, position) : pwrite(file, bytes, left, position);
        if (moved < 0)
            return errno;
        if (moved == 0)
            break;
        *done += moved;
    }
    log_work(reads ? "AIS read" : "AIS write");
    return 0;
}

int ais_transfer(union ais_args *args) {
    /* A driver that does not know the request leaves it as it was, with no answer in it. */
    if (options()->ais == AIS_ABSENT)
        return ENOTTY;
    if (options()->ais == AIS_ABSENT_OLD_KERNEL)
        return EINVAL;

    struct buffer *buffer = buffer_of_handle(args->request.handle);
    pthread_mutex_lock(&driver_lock);
    int error = check(args, buffer);
    if (!error)
        buffer_retain(buffer);
    pthread_mutex_unlock(&driver_lock);

    u64 transferred = 0;
    if (!error) {
        error = move_bytes(args, buffer, &transferred);
        pthread_mutex_lock(&driver_lock);
        buffer_release(buffer);
        pthread_mutex_unlock(&driver_lock);
    }
    args->answer.transferred = transferred;
    args->answer.status = -error;
    return error;
}
