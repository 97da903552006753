/* Each function of the ABI, with good and bad input. Usage: calls FOLDER */

#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <hipfile.h>
#include <unistd.h>

#include "gpu.h"

#define FAILS(call, code) CHECK((call).err == (code))
#define LAYOUT(type, size, field, offset) _Static_assert(sizeof(type) == size && offsetof(type, field) == offset, #type)

LAYOUT(hipFileError_t, 8, hip_drv_err, 4);
LAYOUT(hipFileDescr_t, 24, fs_ops, 16);
LAYOUT(hipFileIOParams_t, 64, u.batch.size, 32);
LAYOUT(hipFileIOParams_t, 64, opcode, 48);
LAYOUT(hipFileIOEvents_t, 24, ret, 16);
LAYOUT(hipFileDriverProps_t, 72, nvfs.driver_control_flags, 28);
LAYOUT(hipFileDriverProps_t, 72, max_batch_io_timeout_msecs, 68);
LAYOUT(hipFileRDMAInfo_t, 16, desc_str, 8);
LAYOUT(hipFileFSOps_t, 40, write, 32);
_Static_assert(hipFileDIONotSet == 5020 && hipFileGetNewFDFailed == 5031 && hipFileIOMaxError == 5039, "codes");

enum { SIZE = 4 << 20 };

static unsigned char *data, *found;
static void *buffer;
static int in_fd, out_fd;
static hipFileHandle_t in, out;

/* Whether the buffer has the file's `size` bytes from `offset` at `at`, and zeros elsewhere. */
static int holds(size_t at, size_t offset, size_t size) {
    CHECK(hipFileWrite(out, buffer, SIZE, 0, 0) == SIZE && pread(out_fd, found, SIZE, 0) == SIZE);
    for (size_t i = 0; i < SIZE; i++)
        if (found[i] != (i - at < size ? data[offset + i - at] : 0))
            return 0;
    gpu_zero(buffer, SIZE, NULL);
    gpu_synchronize(NULL);
    return 1;
}

static void driver_and_parameters(void) {
    size_t number;
    bool flag;
    char text[8];
    unsigned minor = 99;
    hipFileDriverProps_t props;
    OK(hipFileGetVersion(NULL, &minor, NULL));
    CHECK(minor == HIPFILE_VERSION_MINOR && IS_HIPFILE_ERR(-5022) && strstr(HIPFILE_ERRSTR(-5022), "invalid"));
    CHECK(hipFileGetOpErrorString((hipFileOpError_t)1234) && hipFileUseCount() == 0);
    FAILS(hipFileDriverClose(), hipFileDriverNotInitialized);
    CHECK(hipFileRead(NULL, buffer, 1, 0, 0) == -1 && errno == EINVAL);

    OK(hipFileSetParameterSizeT(hipFileParamExecutionMaxIOThreads, 3));
    OK(hipFileSetParameterBool(hipFileParamProfileNvtx, true));
    OK(hipFileSetParameterString(hipFileParamLoggingLevel, "DEBUG"));
    FAILS(hipFileSetParameterSizeT(hipFileParamExecutionMaxIOThreads, 9999), hipFileDriverUnsupportedLimit);
    FAILS(hipFileSetParameterBool((hipFileBoolConfigParameter_t)99, true), hipFileInvalidValue);
    OK(hipFileDriverOpen());
    FAILS(hipFileSetParameterSizeT(hipFileParamExecutionMaxIOThreads, 2), hipFileDriverAlreadyOpen);
    OK(hipFileGetParameterSizeT(hipFileParamExecutionMaxIOThreads, &number));
    OK(hipFileGetParameterBool(hipFileParamProfileNvtx, &flag));
    OK(hipFileGetParameterString(hipFileParamLoggingLevel, text, sizeof text));
    CHECK(number == 3 && flag && strcmp(text, "DEBUG") == 0);
    FAILS(hipFileGetParameterString(hipFileParamLoggingLevel, text, 5), hipFileInvalidValue);

    OK(hipFileDriverSetPollMode(true, 8));
    OK(hipFileDriverSetMaxDirectIOSize(512));
    OK(hipFileDriverSetMaxCacheSize(65536));
    OK(hipFileDriverSetMaxPinnedMemSize(SIZE / 1024));
    FAILS(hipFileDriverSetMaxCacheSize(1), hipFileDriverUnsupportedLimit);
    OK(hipFileDriverGetProperties(&props));
    CHECK(props.nvfs.max_direct_io_size == 512 && props.max_device_cache_size == 65536 && props.max_batch_io_count == 128);
    CHECK(props.nvfs.driver_control_flags & 1 << hipFileUsePollMode);
    FAILS(hipFileDriverGetProperties(NULL), hipFileInvalidValue);
}

static void registration(void) {
    hipFileHandle_t handle;
    hipFileDescr_t description = {.type = hipFileHandleTypeOpaqueFD, .handle.fd = in_fd};
    in = register_fd(in_fd), out = register_fd(out_fd);
    FAILS(hipFileHandleRegister(&handle, &description), hipFileHandleAlreadyRegistered);
    FAILS(hipFileHandleRegister(NULL, &description), hipFileInvalidValue);
    description.handle.fd = -1;
    FAILS(hipFileHandleRegister(&handle, &description), hipFileInternalError);
    description.handle.fd = open(".", O_RDONLY);
    FAILS(hipFileHandleRegister(&handle, &description), hipFileInvalidFileType);
    description.type = hipFileHandleTypeOpaqueWin32;
    FAILS(hipFileHandleRegister(&handle, &description), hipFileIONotSupported);
    hipFileHandleDeregister(NULL);

    FAILS(hipFileBufRegister(NULL, 1, 0), hipFileInvalidValue);
    if (gpu_library)
        FAILS(hipFileBufRegister(buffer, (size_t)1 << 40, 0), hipFileHipPointerRangeError);
    OK(hipFileBufRegister(buffer, SIZE, 0));
    FAILS(hipFileBufRegister(buffer, SIZE, 0), hipFileMemoryAlreadyRegistered);
    FAILS(hipFileBufRegister(found, SIZE, 0), hipFileGPUMemoryPinningFailed);
    FAILS(hipFileBufDeregister(found), hipFileMemoryNotRegistered);
    CHECK(hipFileUseCount() == 1);
}

static void blocking(void) {
    CHECK(hipFileRead(in, buffer, 3000001, 5, 4101) == 3000001 && holds(4101, 5, 3000001));
    CHECK(hipFileRead(in, (char *)buffer + 9, 100, SIZE - 7, 0) == 7 && holds(9, SIZE - 7, 7));
    CHECK(hipFileRead(in, found, SIZE, 0, 0) == SIZE && memcmp(found, data, SIZE) == 0);
    CHECK(hipFileRead(in, buffer, 0, 0, 0) == 0);
    CHECK(hipFileRead((hipFileHandle_t)8, buffer, 1, 0, 0) == -hipFileHandleNotRegistered);
    CHECK(hipFileRead(in, NULL, 1, 0, 0) == -hipFileInvalidValue);
    CHECK(hipFileRead(in, buffer, 0, 0, SIZE) == -hipFileInvalidValue);
    CHECK(hipFileRead(in, buffer, SIZE, 0, 1) == -hipFileInvalidValue);
    CHECK(hipFileRead(in, buffer, 1, -1, 0) == -1 && errno == EINVAL);
    CHECK(hipFileWrite(in, buffer, 1, 0, 0) == -1 && errno == EBADF);
}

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
}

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
    CHECK(gpu_call("hipLaunchHostFunc", "cuLaunchHostFunc", (size_t)stream, (size_t)change_arguments, 0, 0) == 0);
    OK(hipFileReadAsync(in, to, &arguments.size, &arguments.file_offset, &arguments.buffer_offset, &result, stream));
    gpu_synchronize(stream);
    return result;
}

static void streams(void) {
    void *stream = NULL;
    size_t size = SIZE + 1;
    hoff_t zero = 0;
    ssize_t result;
    FAILS(hipFileReadAsync(in, buffer, NULL, &zero, &zero, &result, NULL), hipFileInvalidValue);
    FAILS(hipFileReadAsync(in, buffer, &size, &zero, &zero, &result, NULL), hipFileInvalidValue);
    FAILS(hipFileStreamRegister(NULL, 16), hipFileInvalidValue);
    FAILS(hipFileStreamDeregister(NULL), hipFileInvalidValue);
    if (!gpu_library)
        return;
    CHECK(gpu_call("hipStreamCreateWithPriority", "cuStreamCreateWithPriority", (size_t)&stream, 1, 0, 0) == 0);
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

int main(int argc, char **argv) {
    CHECK(argc == 2 && chdir(argv[1]) == 0);
    const char *runtime = gpu_open();
    data = pattern(SIZE), found = malloc(SIZE), buffer = gpu_alloc(SIZE);
    gpu_zero(buffer, SIZE, NULL);
    gpu_synchronize(NULL);
    CHECK(write(creat("in.bin", 0644), data, SIZE) == SIZE);
    in_fd = open("in.bin", O_RDONLY | O_DIRECT), out_fd = open("out.bin", O_RDWR | O_CREAT | O_TRUNC, 0644);

    driver_and_parameters();
    registration();
    blocking();
    batches();
    streams();

    OK(hipFileDriverClose());
    FAILS(hipFileBufDeregister(buffer), hipFileDriverClosing);
    OK(hipFileDriverOpen());
    CHECK(hipFileRead(in, buffer, 1, 0, 0) == -hipFileHandleNotRegistered && fcntl(in_fd, F_GETFD) != -1);
    printf("OK  every call (%s)\n", runtime);
    return 0;
}
