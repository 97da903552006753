/* Tests the simulator itself, through AMD's runtime. `cargo xtask sim` builds and runs this, with
 * the path of the copy kernel's bundle as its argument.
 *
 * Each case runs in a process of its own, because many are meant to end it. */
#include "../abi.h"
#include "hip.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/kfd_ioctl.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition)                                                     \
    do {                                                                     \
        if (!(condition)) {                                                  \
            fprintf(stderr, "line %d: %s is false\n", __LINE__, #condition); \
            exit(EXIT_FAILURE);                                              \
        }                                                                    \
    } while (0)
#define HIP(call) CHECK((call) == 0)

enum { PAGE = 4096, MIB = 1 << 20, TIME_LIMIT_SECONDS = 120 };

/* This is the copy kernel's argument. */
struct table {
    char *block;
    uint64_t to_device;
    char *late;
    struct {
        char *address;
        uint32_t staged_at;
        uint32_t len;
    } rows[254];
};

static const char *bundle_path;

static char *read_bundle(size_t *size) {
    struct stat status;
    int file = open(bundle_path, O_RDONLY);
    CHECK(file >= 0 && fstat(file, &status) == 0);
    *size = status.st_size;
    char *bundle = malloc(*size);
    CHECK(read(file, bundle, *size) == status.st_size);
    return bundle;
}

static void *load_kernel(const char *bundle, const char *name) {
    void *module, *kernel;
    HIP(hipModuleLoadData(&module, bundle));
    HIP(hipModuleGetFunction(&kernel, module, name));
    return kernel;
}

static void *copy_kernel(void) {
    size_t size;
    return load_kernel(read_bundle(&size), "hipfile_copy");
}

static void launch(void *kernel, struct table *table, unsigned rows) {
    size_t size = sizeof *table;
    void *extra[] = {LAUNCH_BUFFER, table, LAUNCH_BUFFER_SIZE, &size, LAUNCH_END};
    HIP(hipModuleLaunchKernel(kernel, rows, 1, 1, 256, 1, 1, 0, NULL, NULL, extra));
    HIP(hipDeviceSynchronize());
}

/* Has the GPU copy between two addresses that the runtime does not check. */
static void kernel_copy(void *kernel, char *to, char *from, uint32_t len) {
    struct table table = {.block = from, .to_device = 1, .rows = {{.address = to, .len = len}}};
    launch(kernel, &table, 1);
}

static char *patterned(size_t size) {
    char *bytes = aligned_alloc(PAGE, size);
    for (size_t i = 0; i < size; i++)
        bytes[i] = 1 + i % 251;
    return bytes;
}

/* Returns where the GPU sees the memory. */
static char *pin(void *memory, size_t size) {
    char *view;
    HIP(hipHostRegister(memory, size, 0));
    HIP(hipHostGetDevicePointer(&view, memory, 0));
    return view;
}

/* The runtime carves small allocations out of blocks that stay mapped. This size gets its own. */
enum { OWN_MAPPING = 64 * MIB };

static char *allocate(void) {
    char *memory;
    HIP(hipMalloc(&memory, OWN_MAPPING));
    return memory;
}

static char *download(const char *memory, size_t size) {
    char *bytes = malloc(size);
    HIP(hipMemcpy(bytes, memory, size, COPY_BY_ADDRESS));
    return bytes;
}

static void check_round_trip(char *memory, size_t size) {
    char *bytes = patterned(size);
    HIP(hipMemcpy(memory, bytes, size, COPY_BY_ADDRESS));
    CHECK(!memcmp(download(memory, size), bytes, size));
}

enum { SEGMENT = 2 * MIB };

/* Returns a range of addresses that is made of two mappings, as PyTorch's expandable ones are. */
static char *map_two_segments(void) {
    struct location gpu = {.type = LOCATION_DEVICE, .device = 0};
    struct allocation_properties properties = {.type = ALLOCATION_PINNED, .location = gpu};
    struct access_description access = {.location = gpu, .flags = ACCESS_READ_WRITE};
    char *range;
    HIP(hipMemAddressReserve(&range, 2 * SEGMENT, 0, NULL, 0));
    for (char *segment = range; segment < range + 2 * SEGMENT; segment += SEGMENT) {
        void *handle;
        HIP(hipMemCreate(&handle, SEGMENT, &properties, 0));
        HIP(hipMemMap(segment, SEGMENT, 0, handle, 0));
        HIP(hipMemSetAccess(segment, SEGMENT, &access, 1));
    }
    return range;
}

static void the_copy_kernel_copies_only_the_rows_in_its_grid(void) {
    char *bytes = patterned(PAGE);
    char *memory = allocate();
    struct table table = {.block = pin(bytes, PAGE), .to_device = 1};
    for (int row = 0; row < 3; row++) {
        table.rows[row].address = memory + 100 * row;
        table.rows[row].staged_at = 7 + 100 * row;
        table.rows[row].len = 100;
    }
    launch(copy_kernel(), &table, 2);
    char *result = download(memory, PAGE);
    CHECK(!memcmp(result, bytes + 7, 200));
    CHECK(result[200] == 0);
}

static void the_copy_kernel_shifts_and_stops_as_its_late_words_say(void) {
    char *bytes = patterned(PAGE);
    char *memory = allocate();
    uint64_t *late = aligned_alloc(PAGE, PAGE);
    late[0] = 1000;
    late[1] = (uint64_t)memory + 30;
    struct table table = {
        .block = pin(bytes, PAGE),
        .to_device = 1,
        .late = pin(late, PAGE),
        .rows = {{.address = memory, .len = 100}},
    };
    launch(copy_kernel(), &table, 1);
    char *result = download(memory, PAGE);
    CHECK(!memcmp(result + 1000, bytes, 30));
    CHECK(result[0] == 0 && result[1030] == 0);
}

static void a_broken_copy_kernel_gives_wrong_bytes(void) {
    setenv("HIPFILE_SIM_BROKEN_COPY", "1", true);
    char *bytes = patterned(PAGE);
    char *memory = allocate();
    kernel_copy(copy_kernel(), memory, pin(bytes, PAGE), PAGE);
    CHECK(memcmp(download(memory, PAGE), bytes, PAGE));
}

static void the_bundle_is_refused_on_an_architecture_that_it_lacks(void) {
    setenv("HIPFILE_SIM_GFX", "gfx906", true);
    size_t size;
    void *module;
    CHECK(hipModuleLoadData(&module, read_bundle(&size)) == ERROR_NO_BINARY_FOR_GPU);
}

static void a_copy_may_cross_from_one_mapping_into_the_next(void) {
    check_round_trip(map_two_segments(), 2 * SEGMENT);
}

static void memory_from_a_pool_holds_its_bytes(void) {
    char *memory;
    HIP(hipMallocAsync(&memory, 4 * MIB, NULL));
    check_round_trip(memory, 4 * MIB);
    HIP(hipFreeAsync(memory, NULL));
}

static void a_forked_child_cannot_use_the_driver_and_leaves_it_working(void) {
    char *bytes = patterned(MIB);
    char *memory = allocate();
    HIP(hipMemcpy(memory, bytes, MIB, COPY_BY_ADDRESS));
    int driver = open("/dev/kfd", O_RDWR);
    if (fork() == 0) {
        struct kfd_ioctl_get_version_args version;
        bool refused = ioctl(driver, AMDKFD_IOC_GET_VERSION, &version) < 0 && errno == EBADF;
        _exit(refused ? EXIT_SUCCESS : EXIT_FAILURE);
    }
    int status;
    CHECK(wait(&status) > 0 && status == 0);
    CHECK(!memcmp(download(memory, MIB), bytes, MIB));
}

/* ROCm 6 has no AIS calls, so this asks the driver itself to read the bundle's first page into
 * VRAM. It returns the errno, and leaves the driver's answer in `args`. */
static int read_by_ais(union ais_args *args, char **vram) {
    unsigned gpu_id;
    FILE *id_file = fopen("/sys/class/kfd/kfd/topology/nodes/1/gpu_id", "r");
    CHECK(id_file && fscanf(id_file, "%u", &gpu_id) == 1);
    int driver = open("/dev/kfd", O_RDWR);
    struct kfd_ioctl_alloc_memory_of_gpu_args buffer = {
        .size = PAGE,
        .gpu_id = gpu_id,
        .flags = KFD_IOC_ALLOC_MEM_FLAGS_VRAM,
    };
    CHECK(ioctl(driver, AMDKFD_IOC_ALLOC_MEMORY_OF_GPU, &buffer) == 0);
    *vram = mmap(NULL, PAGE, PROT_READ, MAP_SHARED, driver, buffer.mmap_offset);

    *args = (union ais_args){.request = {
        .handle = buffer.handle,
        .size = PAGE,
        .operation = AIS_READ,
        .descriptor = open(bundle_path, O_RDONLY),
    }};
    return ioctl(driver, AMDKFD_IOWR(IOCTL_AIS, union ais_args), args) ? errno : 0;
}

static void ais_reads_a_file_into_vram(void) {
    union ais_args args;
    char *vram;
    size_t size;
    CHECK(read_by_ais(&args, &vram) == 0);
    CHECK(args.answer.transferred == PAGE && args.answer.status == 0);
    CHECK(!memcmp(vram, read_bundle(&size), PAGE));
}

static void an_old_kernel_refuses_ais_and_writes_no_answer(void) {
    setenv("HIPFILE_SIM_AIS", "old-kernel", true);
    union ais_args args;
    char *vram;
    CHECK(read_by_ais(&args, &vram) == EINVAL);
    CHECK(args.answer.status != -EINVAL && vram[0] == 0);
}

/* Each of the next cases first makes the same access lawfully, and says so. */
#define LAWFUL "the lawful access worked\n"

static void writing_freed_memory_is_a_fault(void) {
    void *kernel = copy_kernel();
    char *source = allocate();
    char *target = allocate();
    kernel_copy(kernel, target, source, PAGE);
    fputs(LAWFUL, stderr);
    HIP(hipFree(target));
    kernel_copy(kernel, target, source, PAGE);
}

static void writing_one_byte_past_an_allocation_is_a_fault(void) {
    void *kernel = copy_kernel();
    char *source = allocate();
    char *last_page = allocate() + OWN_MAPPING - PAGE;
    kernel_copy(kernel, last_page, source, PAGE);
    fputs(LAWFUL, stderr);
    kernel_copy(kernel, last_page, source, PAGE + 1);
}

static void reading_unregistered_host_memory_is_a_fault(void) {
    void *kernel = copy_kernel();
    char *target = allocate();
    char *bytes = patterned(PAGE);
    char *view = pin(bytes, PAGE);
    kernel_copy(kernel, target, view, PAGE);
    fputs(LAWFUL, stderr);
    HIP(hipHostUnregister(bytes));
    kernel_copy(kernel, target, view, PAGE);
}

static void writing_an_unmapped_segment_is_a_fault(void) {
    void *kernel = copy_kernel();
    char *source = allocate();
    char *range = map_two_segments();
    kernel_copy(kernel, range, source, 2 * SEGMENT);
    fputs(LAWFUL, stderr);
    HIP(hipMemUnmap(range + SEGMENT, SEGMENT));
    kernel_copy(kernel, range, source, 2 * SEGMENT);
}

static void reading_another_gpus_memory_is_a_fault(void) {
    setenv("HIPFILE_SIM_GPUS", "2", true);
    char *on_first = allocate();
    HIP(hipSetDevice(1));
    void *kernel = copy_kernel();
    char *target = allocate();
    kernel_copy(kernel, target, allocate(), PAGE);
    fputs(LAWFUL, stderr);
    kernel_copy(kernel, target, on_first, PAGE);
}

static void a_kernel_with_no_imitation_ends_the_process(void) {
    char *memory = allocate();
    kernel_copy(copy_kernel(), memory, memory + PAGE, PAGE);
    fputs(LAWFUL, stderr);

    const char old_name[] = "hipfile_copy";
    const char new_name[] = "unknown_copy";
    size_t size;
    char *bundle = read_bundle(&size);
    for (char *name; (name = memmem(bundle, size, old_name, strlen(old_name)));)
        memcpy(name, new_name, strlen(old_name));
    kernel_copy(load_kernel(bundle, new_name), memory, memory + PAGE, PAGE);
}

struct test {
    const char *name;
    void (*run)(void);
    /* If this is set, the simulator must end the process with a message that holds it. */
    const char *last_words;
};
#define PASSES(function) {#function, function, NULL}
#define ENDS(function, words) {#function, function, LAWFUL "simulated GPU: " words}

static const struct test tests[] = {
    PASSES(the_copy_kernel_copies_only_the_rows_in_its_grid),
    PASSES(the_copy_kernel_shifts_and_stops_as_its_late_words_say),
    PASSES(a_broken_copy_kernel_gives_wrong_bytes),
    PASSES(the_bundle_is_refused_on_an_architecture_that_it_lacks),
    PASSES(a_copy_may_cross_from_one_mapping_into_the_next),
    PASSES(memory_from_a_pool_holds_its_bytes),
    PASSES(a_forked_child_cannot_use_the_driver_and_leaves_it_working),
    PASSES(ais_reads_a_file_into_vram),
    PASSES(an_old_kernel_refuses_ais_and_writes_no_answer),
    ENDS(writing_freed_memory_is_a_fault, "memory fault: GPU 0 wrote"),
    ENDS(writing_one_byte_past_an_allocation_is_a_fault, "memory fault: GPU 0 wrote"),
    ENDS(reading_unregistered_host_memory_is_a_fault, "memory fault: GPU 0 read"),
    ENDS(writing_an_unmapped_segment_is_a_fault, "memory fault: GPU 0 wrote"),
    ENDS(reading_another_gpus_memory_is_a_fault, "memory fault: GPU 1 read"),
    ENDS(a_kernel_with_no_imitation_ends_the_process, "it runs no GPU instructions"),
};

static _Noreturn void run_in_child(const struct test *test, int errors) {
    dup2(errors, STDERR_FILENO);
    setrlimit(RLIMIT_CORE, &(struct rlimit){0});
    alarm(TIME_LIMIT_SECONDS);
    test->run();
    exit(EXIT_SUCCESS);
}

static bool passes(const struct test *test) {
    int errors = memfd_create("errors", 0);
    fflush(stdout);
    if (fork() == 0)
        run_in_child(test, errors);
    int status;
    CHECK(wait(&status) > 0);
    char said[PAGE] = "";
    CHECK(pread(errors, said, sizeof said - 1, 0) >= 0);
    close(errors);

    bool aborted = WIFSIGNALED(status) && WTERMSIG(status) == SIGABRT;
    bool passed = test->last_words ? aborted && strstr(said, test->last_words) : status == 0;
    printf("test simulator::%s ... %s\n", test->name, passed ? "ok" : "FAILED");
    if (!passed)
        printf("It ended with wait status %#x, and said:\n%s\n", status, said);
    return passed;
}

int main(int argc, char **argv) {
    CHECK(argc == 2);
    bundle_path = argv[1];
    /* The cases expect the default machine, whichever card the rest of the run has. */
    unsetenv("HIPFILE_SIM_SVM");
    unsetenv("HIPFILE_SIM_AIS");
    unsetenv("HIPFILE_SIM_BROKEN_COPY");
    unsetenv("HIPFILE_SIM_LOG");
    unsetenv("HIPFILE_SIM_GFX");
    unsetenv("HIPFILE_SIM_SMALL_BAR");

    int failures = 0;
    for (size_t i = 0; i < sizeof tests / sizeof *tests; i++)
        failures += !passes(&tests[i]);
    return failures ? EXIT_FAILURE : EXIT_SUCCESS;
}
