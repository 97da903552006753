/* The cases of calls.c for the asynchronous calls. */

static struct arguments {
    size_t size;
    hoff_t file_offset, buffer_offset;
} arguments, later;

static void change_arguments(void *unused) {
    (void)unused;
    usleep(100000);
    arguments = later;
}

/* Reads on a stream whose earlier work changes the arguments, long after the call has been made. */
static ssize_t read_behind_change(void *stream, void *to, struct arguments changed) {
    ssize_t result = -99;
    arguments = (struct arguments){1 << 20, 0, 0}, later = changed;
    gpu_zero(buffer, SIZE, stream);
    gpu_call_host(stream, change_arguments);
    OK(hipFileReadAsync(in, to, &arguments.size, &arguments.file_offset, &arguments.buffer_offset, &result, stream));
    gpu_synchronize(stream);
    return result;
}

static void streams(void) {
    size_t size = SIZE + 1;
    hoff_t zero = 0;
    ssize_t result;
    FAILS(hipFileReadAsync(in, buffer, NULL, &zero, &zero, &result, NULL), hipFileInvalidValue);
    FAILS(hipFileReadAsync(in, buffer, &size, &zero, &zero, &result, NULL), hipFileInvalidValue);
    FAILS(hipFileStreamRegister(NULL, 16), hipFileInvalidValue);
    FAILS(hipFileStreamDeregister((void *)64), hipFileInvalidValue);
    OK(hipFileStreamRegister(NULL, 0));
    OK(hipFileStreamRegister(NULL, 0));
    OK(hipFileStreamDeregister(NULL));
    OK(hipFileStreamDeregister(NULL));
    if (!gpu_library)
        return;
    void *stream = gpu_stream();
    struct arguments moved = {700001, 13, 2000003};
    CHECK(read_behind_change(stream, buffer, moved) == 700001 && holds(2000003, 13, 700001));
    CHECK(read_behind_change(stream, found, moved) == 700001 && memcmp(found + 2000003, data + 13, 700001) == 0);
    CHECK(read_behind_change(stream, buffer, (struct arguments){2 << 20, 0, 0}) == -hipFileInvalidValue && holds(0, 0, 0));
    CHECK(read_behind_change(stream, buffer, (struct arguments){9, 0, SIZE - 1}) == -hipFileInvalidValue && holds(0, 0, 0));

    OK(hipFileStreamRegister(stream, HIPFILE_STREAM_FIXED_FILE_OFFSET));
    FAILS(hipFileStreamRegister(stream, 0), hipFileInvalidValue);
    CHECK(read_behind_change(stream, buffer, moved) == 700001 && holds(2000003, 0, 700001));
    OK(hipFileStreamDeregister(stream));
    OK(hipFileStreamRegister(stream, 7));
    CHECK(read_behind_change(stream, buffer, moved) == 1 << 20 && holds(0, 0, 1 << 20));
    OK(hipFileStreamDeregister(stream));
}

static void the_null_stream_is_synchronous(void) {
    struct arguments moved = {700001, 13, 2000003};
    ssize_t result = -99;
    arguments = moved;
    if (gpu_library) {
        arguments = (struct arguments){1 << 20, 0, 0}, later = moved;
        gpu_call_host(NULL, change_arguments);
    }
    OK(hipFileReadAsync(in, buffer, &arguments.size, &arguments.file_offset, &arguments.buffer_offset, &result, NULL));
    CHECK(result == 700001);
    OK(hipFileWriteAsync(out, buffer, &arguments.size, &arguments.file_offset, &arguments.buffer_offset, &result, NULL));
    CHECK(result == 700001 && pread(out_fd, found, 700001, 13) == 700001 && memcmp(found, data + 13, 700001) == 0);
    CHECK(holds(2000003, 13, 700001));
}

static void a_held_stream_does_not_hold_the_call(void) {
    if (!gpu_library)
        return;
    if (!gpu_has_copy_kernel()) {
        puts("skipped: a held stream holds the call on a GPU with no copy kernel");
        return;
    }
    void *stream = gpu_stream();
    struct arguments reading = {1 << 20, 0, 0}, writing = reading;
    ssize_t bytes_read = -99, bytes_written = -99;
    gpu_hold(stream);
    OK(hipFileReadAsync(in, buffer, &reading.size, &reading.file_offset, &reading.buffer_offset, &bytes_read, stream));
    OK(hipFileWriteAsync(out, buffer, &writing.size, &writing.file_offset, &writing.buffer_offset, &bytes_written, stream));
    CHECK(bytes_read == 0 && bytes_written == 0);

    reading = (struct arguments){600001, 17, 3000005};
    writing = (struct arguments){500001, 29, 3000006};
    gpu_release();
    gpu_synchronize(stream);
    CHECK(bytes_read == 600001 && bytes_written == 500001);
    CHECK(pread(out_fd, found, 500001, 29) == 500001 && memcmp(found, data + 18, 500001) == 0);
    CHECK(holds(3000005, 17, 600001));
}

static void a_refusal_by_the_file_is_the_transfers_result(void) {
    struct arguments writing = {4096, 0, 0};
    ssize_t result = -99;
    void *stream = gpu_library ? gpu_stream() : NULL;
    OK(hipFileWriteAsync(in, buffer, &writing.size, &writing.file_offset, &writing.buffer_offset, &result, stream));
    CHECK(result == -1);
}

/* Strict mode forbids staging, so the call waits for the stream before it reads its arguments. */
static void strict_mode_checks_the_arguments_at_their_turn(void) {
    if (!gpu_library)
        return;
    OK(hipFileSetParameterBool(hipFileParamForceCompatMode, false));
    OK(hipFileSetParameterBool(hipFileParamPropertiesAllowCompatMode, false));
    in = register_fd(in_fd);
    void *stream = gpu_stream();
    CHECK(read_behind_change(stream, buffer, (struct arguments){2 << 20, 0, 0}) == -hipFileInvalidValue);
    CHECK(read_behind_change(stream, buffer, (struct arguments){0, 0, 0}) == 0);
    OK(hipFileDriverClose());
    OK(hipFileSetParameterBool(hipFileParamPropertiesAllowCompatMode, true));
}
