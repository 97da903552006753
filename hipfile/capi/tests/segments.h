/* The case of calls.c for an allocation of many mappings, as PyTorch's expandable segments are. */

enum { MAPPING = 64 << 10, MAPPINGS = 2000 };

static void map_segment(char *segment, size_t first, size_t end) {
    enum { PINNED = 1, ON_DEVICE = 1, READ_AND_WRITE = 3 };
    unsigned properties[8] = {PINNED, 0, ON_DEVICE}, access[] = {ON_DEVICE, 0, READ_AND_WRITE};
    for (size_t i = first; i < end; i++) {
        size_t handle, address = (size_t)segment + i * MAPPING;
        CHECK(gpu_call5("hipMemCreate", (size_t)&handle, MAPPING, (size_t)properties, 0, 0) == 0);
        CHECK(gpu_call5("hipMemMap", address, MAPPING, 0, handle, 0) == 0);
        CHECK(gpu_call5("hipMemSetAccess", address, MAPPING, (size_t)access, 1, 0) == 0);
    }
}

/* Only the double counts them. */
static unsigned pointer_queries(void) {
    const char *name = "hip_double_pointer_queries";
    return dlsym(gpu_library, name) ? gpu_call5(name, 0, 0, 0, 0, 0) : 0;
}

/* Queues a read to the start of a segment, moves it to `at`, and returns its result. */
static ssize_t read_moved_to(char *base, hoff_t at, void *stream) {
    size_t size = 4096;
    hoff_t file_offset = 7, buffer_offset = 0;
    ssize_t result;
    gpu_hold(stream);
    OK(hipFileReadAsync(in, base, &size, &file_offset, &buffer_offset, &result, stream));
    buffer_offset = at;
    gpu_release();
    gpu_synchronize(stream);
    if (result > 0)
        CHECK(hipFileWrite(out, base, size, 0, at) == 4096 && pread(out_fd, found, size, 0) == 4096 && memcmp(found, data + 7, size) == 0);
    return result;
}

static void a_small_transfer_does_not_walk_a_segment(void) {
    if (!gpu_is_hip || !gpu_has_copy_kernel()) {
        puts("skipped: segments of many mappings need HIP and a copy kernel");
        return;
    }
    char *segment;
    void *stream = gpu_stream();
    const hoff_t end = MAPPINGS * MAPPING;
    CHECK(gpu_call5("hipMemAddressReserve", (size_t)&segment, 2 * end, 0, 0, 0) == 0);
    map_segment(segment, 0, MAPPINGS);
    CHECK(read_moved_to(segment, end - 4096, stream) == 4096);

    unsigned before = pointer_queries();
    CHECK(read_moved_to(segment, end - MAPPING - 9, stream) == 4096);
    CHECK(read_moved_to(segment + 5 * MAPPING, end / 2, stream) == 4096);
    CHECK(read_moved_to(segment, end - 4095, stream) == -hipFileInvalidValue);
    CHECK(hipFileRead(in, segment, 4096, 0, end - 4095) == -hipFileInvalidValue);
    CHECK(pointer_queries() - before < 60);

    map_segment(segment, MAPPINGS, MAPPINGS + 2);
    CHECK(read_moved_to(segment, end + MAPPING, stream) == 4096);
    if (!dlsym(gpu_library, "hipMemUnmap"))
        return;
    for (size_t i = MAPPINGS - 1; i < MAPPINGS + 2; i++)
        CHECK(gpu_call5("hipMemUnmap", (size_t)segment + i * MAPPING, MAPPING, 0, 0, 0) == 0);
    CHECK(hipFileRead(in, segment, 4096, 0, end - 4096) == -hipFileInvalidValue);
    CHECK(read_moved_to(segment, end - MAPPING - 4096, stream) == 4096);
}
