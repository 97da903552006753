/* The cases of calls.c for batches. */

static void batches(void) {
    enum { COUNT = 8, EACH = 70001 };
    hipFileBatchHandle_t batch;
    hipFileIOParams_t entries[COUNT];
    hipFileIOEvents_t events[COUNT];
    struct timespec now = {0, 0}, malformed = {0, -1};
    unsigned count = COUNT, seen = 0;
    for (size_t i = 0; i < COUNT; i++)
        entries[i] = (hipFileIOParams_t){hipFileBatch, {{buffer, 3 + i * EACH, i * EACH, EACH}}, in, hipFileBatchRead, (void *)i};
    FAILS(hipFileBatchIOSetUp(&batch, 129), hipFileInvalidValue);
    OK(hipFileBatchIOSetUp(&batch, COUNT));
    OK(hipFileBatchIOGetStatus(batch, 1, &count, events, NULL));
    CHECK(count == 0);
    FAILS(hipFileBatchIOGetStatus(batch, 0, &count, events, &now), hipFileInvalidValue);

    entries[COUNT - 1].opcode = (hipFileOpcode_t)7;
    FAILS(hipFileBatchIOSubmit(batch, COUNT, entries, 0), hipFileInvalidValue);
    entries[COUNT - 1].opcode = hipFileBatchWrite;
    OK(hipFileBatchIOSubmit(batch, COUNT, entries, 0));
    FAILS(hipFileBatchIOSubmit(batch, 1, entries, 0), hipFileBatchFull);
    count = COUNT;
    FAILS(hipFileBatchIOGetStatus(batch, 1, &count, events, &malformed), hipFileInvalidValue);
    OK(hipFileBatchIOGetStatus(batch, COUNT, &count, events, NULL));
    for (unsigned i = 0; i < count; i++) {
        int is_last = (size_t)events[i].cookie == COUNT - 1;
        CHECK(events[i].status == (is_last ? hipFileFailed : hipFileComplete) && (ssize_t)events[i].ret == (is_last ? -EBADF : EACH));
        seen |= 1u << (size_t)events[i].cookie;
    }
    CHECK(seen == (1u << COUNT) - 1 && holds(0, 3, (COUNT - 1) * EACH));

    OK(hipFileBatchIOSubmit(batch, COUNT - 1, entries, 0));
    OK(hipFileBatchIOCancel(batch));
    OK(hipFileBatchIOGetStatus(batch, 0, &count, events, &now));
    CHECK(count == COUNT - 1);
    for (unsigned i = 0; i < count; i++)
        CHECK(events[i].status == hipFileCanceled || (events[i].status == hipFileComplete && events[i].ret == EACH));
    hipFileBatchIODestroy(batch);
    FAILS(hipFileBatchIOCancel(batch), hipFileInvalidValue);
    gpu_zero(buffer, SIZE, NULL);
    gpu_synchronize(NULL);
}

/* These two take the place of the C library's for the whole process, and so count hipfile's calls. */
static atomic_int read_calls, write_calls;

ssize_t counted_pread(int fd, void *to, size_t size, off_t offset) __asm__("pread");
ssize_t counted_pread(int fd, void *to, size_t size, off_t offset) {
    read_calls++;
    return syscall(SYS_pread64, fd, to, size, offset);
}

ssize_t counted_pwrite(int fd, const void *from, size_t size, off_t offset) __asm__("pwrite");
ssize_t counted_pwrite(int fd, const void *from, size_t size, off_t offset) {
    write_calls++;
    return syscall(SYS_pwrite64, fd, from, size, offset);
}

enum { MOST_ENTRIES = 128 };

/* The entries of the next batch. Each one's cookie is its index. */
static hipFileIOParams_t queued[MOST_ENTRIES];
static size_t queued_count;

/* How each entry of the last batch ended, by its index. */
static hipFileIOEvents_t ended[MOST_ENTRIES];

static void queue(hipFileOpcode_t opcode, hipFileHandle_t file, size_t offset, void *base, size_t at, size_t size) {
    queued[queued_count] = (hipFileIOParams_t){hipFileBatch, {{base, offset, at, size}}, file, opcode, (void *)queued_count};
    queued_count++;
}

static hipFileBatchHandle_t submit_queued(void) {
    hipFileBatchHandle_t batch;
    OK(hipFileBatchIOSetUp(&batch, MOST_ENTRIES));
    OK(hipFileBatchIOSubmit(batch, queued_count, queued, 0));
    return batch;
}

/* Takes the events one at a time, and checks that each entry has exactly one. */
static void finish(hipFileBatchHandle_t batch) {
    hipFileIOEvents_t event;
    unsigned count = 1;
    memset(ended, 0, sizeof ended);
    for (size_t i = 0; i < queued_count; i++) {
        OK(hipFileBatchIOGetStatus(batch, 1, &count, &event, NULL));
        size_t index = (size_t)event.cookie;
        CHECK(count == 1 && index < queued_count && ended[index].status == 0);
        ended[index] = event;
    }
    OK(hipFileBatchIOGetStatus(batch, 1, &count, &event, NULL));
    CHECK(count == 0);
    hipFileBatchIODestroy(batch);
    queued_count = 0;
}

static int moved(size_t index, size_t size) {
    return ended[index].status == hipFileComplete && ended[index].ret == size;
}

/* Runs the queued entries, each of which must move all of its bytes. */
static void run_queued(void) {
    size_t count = queued_count;
    finish(submit_queued());
    for (size_t i = 0; i < count; i++)
        CHECK(moved(i, queued[i].u.batch.size));
}

static void a_batch_merges_neighbours(void) {
    enum { PAIRS = MOST_ENTRIES / 2, EACH = 1001, ALL = PAIRS * EACH, FAR = 1 << 20 };
    CHECK(pwrite(out_fd, data, ALL, 0) == ALL);
    /* Reads and writes alternate, and both run backwards. */
    for (size_t i = PAIRS; i-- > 0;) {
        queue(hipFileBatchRead, out, i * EACH, buffer, 5 + i * EACH, EACH);
        queue(hipFileBatchWrite, out, FAR + i * EACH, data, 9 + i * EACH, EACH);
    }
    read_calls = write_calls = 0;
    run_queued();
    CHECK(read_calls > 0 && read_calls <= PAIRS / 8);
    CHECK(write_calls > 0 && write_calls <= PAIRS / 8);
    CHECK(pread(out_fd, found, ALL, FAR) == ALL && memcmp(found, data + 9, ALL) == 0);
    CHECK(holds(5, 0, ALL));
}

static void merged_entries_keep_their_own_results(void) {
    int write_only_fd = open("out.bin", O_WRONLY);
    hipFileHandle_t write_only = register_fd(write_only_fd);
    queue(hipFileBatchRead, in, SIZE - 107, buffer, 0, 100);
    queue(hipFileBatchRead, write_only, 0, buffer, 1000, 100);
    queue(hipFileBatchRead, in, SIZE - 7, buffer, 100, 100);
    queue(hipFileBatchRead, in, 0, buffer, 2000, 0);
    queue(hipFileBatchRead, in, INT64_MAX, buffer, 3000, 100);
    queue(hipFileBatchRead, in, SIZE, buffer, 4000, 100);
    queue(hipFileBatchRead, in, 3, found, 1, 5000);
    finish(submit_queued());
    CHECK(moved(0, 100) && moved(2, 7) && moved(3, 0) && moved(5, 0) && moved(6, 5000));
    CHECK(ended[1].status == hipFileFailed && (ssize_t)ended[1].ret == -EBADF);
    CHECK(ended[4].status == hipFileFailed && (ssize_t)ended[4].ret == -EINVAL);
    CHECK(memcmp(found + 1, data + 3, 5000) == 0 && holds(0, SIZE - 107, 107));
    hipFileHandleDeregister(write_only);
    CHECK(close(write_only_fd) == 0);
}

static void conflicting_entries_run_in_order(void) {
    /* Each read sees the writes before it, and none of those after it. */
    queue(hipFileBatchWrite, out, 0, data, 0, 9000);
    queue(hipFileBatchRead, out, 0, found, 0, 9000);
    queue(hipFileBatchRead, out, 10, found, 30000, 10);
    queue(hipFileBatchWrite, out, 5000, data, 7, 9000);
    queue(hipFileBatchWrite, out, 6000, data, 11, 1000);
    queue(hipFileBatchRead, out, 5000, found, 10000, 2000);
    run_queued();
    CHECK(memcmp(found, data, 9000) == 0 && memcmp(found + 30000, data + 10, 10) == 0);
    CHECK(memcmp(found + 10000, data + 7, 1000) == 0 && memcmp(found + 11000, data + 11, 1000) == 0);

    /* These have no order, and agree on the bytes that they share. */
    int twin_fd = open("out.bin", O_RDWR);
    hipFileHandle_t twin = register_fd(twin_fd);
    queue(hipFileBatchWrite, out, 0, data, 1, 6000);
    queue(hipFileBatchWrite, twin, 3000, data, 3001, 6000);
    queue(hipFileBatchRead, in, 0, buffer, 0, 6000);
    queue(hipFileBatchRead, in, 3000, (char *)buffer + 3000, 0, 6000);
    run_queued();
    CHECK(pread(out_fd, found, 9000, 0) == 9000 && memcmp(found, data + 1, 9000) == 0);
    CHECK(holds(0, 0, 9000));
    hipFileHandleDeregister(twin);
    CHECK(close(twin_fd) == 0);
}

static void a_batch_spans_devices(void) {
    int devices = 0;
    if (!gpu_library || !gpu_is_hip)
        return;
    CHECK(gpu_call("hipGetDeviceCount", "", (size_t)&devices, 0, 0, 0) == 0);
    if (devices < 2)
        return;
    CHECK(gpu_call("hipSetDevice", "", 1, 0, 0, 0) == 0);
    void *other = gpu_alloc(8192);
    CHECK(gpu_call("hipSetDevice", "", 0, 0, 0, 0) == 0);
    for (size_t at = 0; at < 6000; at += 3000) {
        queue(hipFileBatchRead, in, at, buffer, at, 3000);
        queue(hipFileBatchRead, in, 77 + at, other, at, 3000);
    }
    run_queued();
    CHECK(hipFileWrite(out, other, 6000, 0, 0) == 6000 && pread(out_fd, found, 6000, 0) == 6000);
    CHECK(memcmp(found, data + 77, 6000) == 0 && holds(0, 0, 6000));
}

static void cancelling_reaches_each_merged_entry(void) {
    if (!gpu_library)
        return;
    /* The batch's reads cannot start before this write of the same bytes, whose stream is held. */
    void *stream = gpu_stream();
    size_t size = 9000;
    hoff_t zero = 0;
    ssize_t result;
    OK(hipFileStreamRegister(stream, 7));
    gpu_hold(stream);
    OK(hipFileWriteAsync(out, data, &size, &zero, &zero, &result, stream));
    OK(hipFileStreamDeregister(stream));
    for (size_t at = 0; at < size; at += 3000)
        queue(hipFileBatchRead, out, at, buffer, at, 3000);
    hipFileBatchHandle_t batch = submit_queued();
    OK(hipFileBatchIOCancel(batch));
    finish(batch);
    for (size_t i = 0; i < 3; i++)
        CHECK(ended[i].status == hipFileCanceled);
    gpu_release();
    gpu_synchronize(stream);
    CHECK(result == 9000 && holds(0, 0, 0));
}
