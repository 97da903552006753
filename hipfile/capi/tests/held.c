/* An asynchronous call returns while the program holds its streams, even if it is the process's first.
 * Each case has a process of its own, and hangs if it fails. Usage: held FOLDER */

#define _GNU_SOURCE
#include <fcntl.h>
#include <hipfile.h>
#include <sys/wait.h>

#include "gpu.h"

enum { SIZE = 1 << 20, HARDWARE_QUEUES = 4, HIGH = -1 };

/* This is far longer than memory rests before the library releases it. */
enum { PAUSE_US = 200000 };

static unsigned char *data;
static void *buffer;
static int fd;
static hipFileHandle_t file;

/* The streams that are held wait for this word. */
static _Atomic uint64_t *gate;
static size_t gate_view;

static void *held_stream(int priority) {
    void *stream = gpu_stream_of_priority(priority);
    gpu_zero(buffer, SIZE, stream);
    gpu_synchronize(stream);
    CHECK(gpu_call5("hipStreamWaitValue64", (size_t)stream, gate_view, 1, 0, UINT64_MAX) == 0);
    return stream;
}

/* Queues two reads on a held stream, opens the gate, and returns the second one's result. */
static ssize_t read_while_held(void *stream) {
    size_t size = SIZE;
    hoff_t zero = 0;
    ssize_t results[2];
    for (int i = 0; i < 2; i++) {
        usleep(PAUSE_US);
        OK(hipFileReadAsync(file, buffer, &size, &zero, &zero, &results[i], stream));
    }
    CHECK(results[0] == 0 && results[1] == 0);
    *gate = 1;
    gpu_synchronize(stream);
    return results[1];
}

static int buffer_has(const unsigned char *expected) {
    unsigned char *found = malloc(SIZE);
    int copy = open(".", O_TMPFILE | O_RDWR, 0600);
    CHECK(hipFileWrite(register_fd(copy), buffer, SIZE, 0, 0) == SIZE && pread(copy, found, SIZE, 0) == SIZE);
    return memcmp(found, expected, SIZE) == 0;
}

static void expect_read(void *stream) {
    CHECK(read_while_held(stream) == SIZE && buffer_has(data));
}

static void first_call(void) {
    expect_read(held_stream(0));
}

static void after_registering(void) {
    OK(hipFileBufRegister(buffer, SIZE, 0));
    expect_read(held_stream(0));
}

/* Another limit opens another device, and the first has memory. */
static void after_a_change_of_parameters(void) {
    OK(hipFileBufRegister(buffer, SIZE, 0));
    void *stream = held_stream(0);
    OK(hipFileDriverSetMaxCacheSize(65536));
    expect_read(stream);
}

static void after_closing_the_driver(void) {
    OK(hipFileBufRegister(buffer, SIZE, 0));
    OK(hipFileDriverClose());
    void *stream = held_stream(0);
    file = register_fd(fd);
    expect_read(stream);
}

/* A window of the page cache would be unpinned once the blocking read had ended. */
static void after_a_lent_read_beside_a_registered_stream(void) {
    enum { LENT = 4 << 20 };
    int large = open(".", O_TMPFILE | O_RDWR, 0600);
    CHECK(write(large, pattern(LENT), LENT) == LENT);
    void *to = gpu_alloc(LENT);
    CHECK(setenv("HIPFILE_LENDING", "always", 1) == 0);
    OK(hipFileBufRegister(buffer, SIZE, 0));
    void *stream = held_stream(0);
    OK(hipFileStreamRegister(stream, 0));
    CHECK(hipFileRead(register_fd(large), to, LENT, 0, 0) == LENT);
    expect_read(stream);
}

/* These fill the hardware queues that the library's own streams use too. */
static void *hold_high_priority_streams(void) {
    void *stream = NULL;
    for (int i = 0; i < HARDWARE_QUEUES; i++)
        stream = held_stream(HIGH);
    return stream;
}

static void behind_high_priority_streams(void) {
    expect_read(hold_high_priority_streams());
}

/* The kernel's test could not be waited for, so the transfer must find its verdict. */
static void behind_them_with_a_broken_kernel(void) {
    CHECK(read_while_held(hold_high_priority_streams()) == -hipFileInternalError);
    CHECK(buffer_has(calloc(SIZE, 1)));
}

static void run(const char *name, void (*body)(void)) {
    fflush(stdout);
    if (fork() != 0) {
        int status;
        CHECK(wait(&status) > 0);
        if (status != 0) {
            fprintf(stderr, "%s has failed or hung\n", name);
            exit(1);
        }
        return;
    }
    alarm(60);
    gpu_open();
    if (!gpu_is_hip || !gpu_has_copy_kernel()) {
        printf("skipped: %s needs HIP and a copy kernel\n", name);
        exit(0);
    }
    data = pattern(SIZE), buffer = gpu_alloc(SIZE), gate = aligned_alloc(4096, 4096);
    *gate = 0;
    CHECK(gpu_call("hipHostRegister", "", (size_t)gate, 4096, 3, 0) == 0);
    CHECK(gpu_call("hipHostGetDevicePointer", "", (size_t)&gate_view, (size_t)gate, 0, 0) == 0);
    fd = open(".", O_TMPFILE | O_RDWR, 0600);
    CHECK(write(fd, data, SIZE) == SIZE);
    file = register_fd(fd);
    body();
    printf("OK  %s\n", name);
    exit(0);
}

#define RUN(body) run(#body, body)

int main(int argc, char **argv) {
    CHECK(argc == 2 && chdir(argv[1]) == 0);
    RUN(first_call);
    RUN(after_registering);
    RUN(after_a_change_of_parameters);
    RUN(after_closing_the_driver);
    RUN(after_a_lent_read_beside_a_registered_stream);
    RUN(behind_high_priority_streams);
    if (getenv("HIPFILE_SIM") && setenv("HIPFILE_SIM_BROKEN_COPY", "1", 1) == 0)
        RUN(behind_them_with_a_broken_kernel);
    else
        puts("skipped: only the simulator runs behind_them_with_a_broken_kernel");
    return 0;
}
