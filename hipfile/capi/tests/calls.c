/* Each function of the ABI, with good and bad input. Usage: calls FOLDER */

#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <hipfile.h>
#include <stdatomic.h>
#include <sys/syscall.h>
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

    /* This is HIPFILE_PINNED_LIMIT, which main has set. */
    OK(hipFileGetParameterSizeT(hipFileParamPropertiesMaxDeviceCacheSizeKB, &number));
    CHECK(number == 128 * 1024);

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
    /* A deregistered buffer no longer counts against the limit. */
    OK(hipFileBufDeregister(buffer));
    OK(hipFileBufRegister(buffer, SIZE, 0));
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

#include "batches.h"
#include "segments.h"
#include "stats.h"
#include "streams.h"

int main(int argc, char **argv) {
    CHECK(argc == 2 && chdir(argv[1]) == 0);
    CHECK(setenv("HIPFILE_PINNED_LIMIT", "128M", 1) == 0);
    const char *runtime = gpu_open();
    data = pattern(SIZE), found = malloc(SIZE), buffer = gpu_alloc(SIZE);
    gpu_zero(buffer, SIZE, NULL);
    gpu_synchronize(NULL);
    CHECK(write(creat("in.bin", 0644), data, SIZE) == SIZE);
    in_fd = open("in.bin", O_RDONLY | O_DIRECT), out_fd = open("out.bin", O_RDWR | O_CREAT | O_TRUNC, 0644);

    /* A call that waits for a stream that the test holds would hang. */
    alarm(300);
    driver_and_parameters();
    registration();
    blocking();
    batches();
    a_batch_merges_neighbours();
    merged_entries_keep_their_own_results();
    conflicting_entries_run_in_order();
    a_batch_spans_devices();
    cancelling_reaches_each_merged_entry();
    streams();
    the_null_stream_is_synchronous();
    a_held_stream_does_not_hold_the_call();
    a_refusal_by_the_file_is_the_transfers_result();
    a_small_transfer_does_not_walk_a_segment();

    OK(hipFileDriverClose());
    FAILS(hipFileBufDeregister(buffer), hipFileDriverClosing);
    strict_mode_checks_the_arguments_at_their_turn();
    statistics_count_what_has_happened();
    OK(hipFileDriverOpen());
    CHECK(hipFileRead(in, buffer, 1, 0, 0) == -hipFileHandleNotRegistered && fcntl(in_fd, F_GETFD) != -1);
    printf("OK  every call (%s)\n", runtime);
    return 0;
}
