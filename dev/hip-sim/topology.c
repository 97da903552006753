/* Describes the machine as KFD does in sysfs. Node 0 is the CPU, and the other nodes are GPUs.
 *
 * The description is a tree of real files beside this library, so any way of reading them works.
 * Each set of options has its own tree, which the first process that needs it writes. */
#include "sim.h"

#include <dlfcn.h>
#include <errno.h>
#include <ftw.h>
#include <hsakmt/hsakmttypes.h>
#include <libgen.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    CPU_NODE = 0,
    CAPABILITY_AIS = 0x40,
    CAPABILITY_AQL_DOORBELLS = 0x2000,
    CAPABILITY_SVM = 0x08000000,
    AMD_VENDOR_ID = 0x1002,
    MI300X_DEVICE_ID = 0x74a1,
    /* The runtime turns features off for old firmware, so this is newer than any. */
    FIRMWARE_VERSION = 1000,
    FIRST_RDNA_VERSION = 100000,
    LINK_ENABLED = 1,
    CACHE_OF_DATA = 1,
    CACHE_OF_COMPUTE_UNIT = 8,
};
#define FIRST_SIMD_ID 0x80001000u

struct property {
    const char *name;
    u64 value;
};

/* The finished tree is at `folder`. It is written at `draft`, so no process sees a part of it. */
static char *folder;
static char *draft;

__attribute__((format(printf, 1, 2))) static char *text(const char *format, ...) {
    char *result;
    va_list values;
    va_start(values, format);
    if (vasprintf(&result, format, values) < 0)
        die("out of memory");
    va_end(values);
    return result;
}

/* Creates a file in the draft, and the folders that lead to it. */
static FILE *create(const char *name) {
    char *path = text("%s/%s", draft, name);
    for (char *slash = strchr(path + strlen(draft), '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        mkdir(path, 0755);
        *slash = '/';
    }
    FILE *file = fopen(path, "we");
    if (!file)
        die("cannot create %s: %s", path, strerror(errno));
    free(path);
    return file;
}

static FILE *create_in_node(u32 node, const char *name) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "nodes/%u/%s", node, name);
    return create(path);
}

/* This and write_properties close the file. */
static void write_number(FILE *file, u32 number) {
    fprintf(file, "%u\n", number);
    fclose(file);
}

static void write_properties(FILE *file, const struct property *properties, size_t count) {
    for (size_t i = 0; i < count; i++)
        fprintf(file, "%s %lu\n", properties[i].name, properties[i].value);
    fclose(file);
}

static u32 capability(void) {
    u32 bits = CAPABILITY_AQL_DOORBELLS;
    if (options()->svm)
        bits |= CAPABILITY_SVM;
    if (options()->ais == AIS_WORKS || options()->ais == AIS_NO_ROUTE)
        bits |= CAPABILITY_AIS;
    return bits;
}

static void write_memory(u32 node, HSA_HEAPTYPE type) {
    const struct property bank[] = {
        {"heap_type", type}, {"size_in_bytes", VRAM_SIZE}, {"flags", 0},
        {"width", 64},       {"mem_clk_max", 1300},
    };
    write_properties(create_in_node(node, "mem_banks/0/properties"), bank, LENGTH(bank));
}

static void write_link(u32 from, u32 to, u32 index) {
    const struct property link[] = {
        {"type", HSA_IOLINKTYPE_PCIEXPRESS},
        {"node_from", from},
        {"node_to", to},
        {"weight", 20},
        {"max_bandwidth", 64000},
        {"flags", LINK_ENABLED},
    };
    char name[64];
    snprintf(name, sizeof name, "io_links/%u/properties", index);
    write_properties(create_in_node(from, name), link, LENGTH(link));
}

static void write_cpu(void) {
    const struct property cpu[] = {
        {"cpu_cores_count", sysconf(_SC_NPROCESSORS_ONLN)},
        {"simd_count", 0},
        {"mem_banks_count", 1},
        {"caches_count", 0},
        {"io_links_count", options()->gpus},
        {"p2p_links_count", 0},
        {"cpu_core_id_base", 0},
        {"gfx_target_version", 0},
        {"capability", 0},
        {"max_engine_clk_ccompute", 2000},
    };
    write_properties(create_in_node(CPU_NODE, "properties"), cpu, LENGTH(cpu));
    write_number(create_in_node(CPU_NODE, "gpu_id"), 0);
    write_memory(CPU_NODE, HSA_HEAPTYPE_SYSTEM);
}

/* The GPU has only eight compute units, because the runtime sets memory aside for each. */
static void write_gpu(u32 gpu) {
    u32 node = gpu + 1;
    u32 pci_bus = node;
    const struct property properties[] = {
        {"cpu_cores_count", 0},
        {"simd_count", 32},
        {"mem_banks_count", 1},
        {"caches_count", 1},
        {"io_links_count", 1},
        {"p2p_links_count", 0},
        {"simd_id_base", FIRST_SIMD_ID},
        {"max_waves_per_simd", 8},
        {"lds_size_in_kb", 64},
        {"wave_front_size", options()->gfx_version >= FIRST_RDNA_VERSION ? 32 : 64},
        {"array_count", 2},
        {"simd_arrays_per_engine", 1},
        {"cu_per_simd_array", 4},
        {"simd_per_cu", 4},
        {"max_slots_scratch_cu", 32},
        {"gfx_target_version", options()->gfx_version},
        {"vendor_id", AMD_VENDOR_ID},
        {"device_id", MI300X_DEVICE_ID},
        {"location_id", pci_bus << 8},
        {"domain", 0},
        {"drm_render_minor", FIRST_RENDER_MINOR + gpu},
        {"num_sdma_engines", 2},
        {"num_sdma_xgmi_engines", 0},
        {"num_sdma_queues_per_engine", 8},
        {"num_cp_queues", 24},
        {"max_engine_clk_fcompute", 2100},
        {"local_mem_size", 0},
        {"fw_version", FIRMWARE_VERSION},
        {"capability", capability()},
        {"sdma_fw_version", FIRMWARE_VERSION},
        {"unique_id", node},
        {"num_xcc", 1},
    };
    const struct property cache[] = {
        {"processor_id_low", FIRST_SIMD_ID},
        {"level", 1},
        {"size", 32},
        {"cache_line_size", 64},
        {"type", CACHE_OF_DATA | CACHE_OF_COMPUTE_UNIT},
        {"sibling_map", 1},
    };
    write_properties(create_in_node(node, "properties"), properties, LENGTH(properties));
    write_properties(create_in_node(node, "caches/0/properties"), cache, LENGTH(cache));
    write_number(create_in_node(node, "gpu_id"), FIRST_GPU_ID + gpu);
    write_memory(node, options()->small_bar ? HSA_HEAPTYPE_FRAME_BUFFER_PRIVATE
                                            : HSA_HEAPTYPE_FRAME_BUFFER_PUBLIC);
    write_link(node, CPU_NODE, 0);
    write_link(CPU_NODE, node, gpu);
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *walk) {
    (void)status;
    (void)type;
    (void)walk;
    return remove(path);
}

static void write_tree(void) {
    draft = text("%s.XXXXXX", folder);
    if (!mkdtemp(draft) || chmod(draft, 0755))
        die("cannot create %s: %s", draft, strerror(errno));

    const struct property system[] = {{"platform_oem", 0}, {"platform_id", 0}, {"platform_rev", 0}};
    write_properties(create("system_properties"), system, LENGTH(system));
    write_number(create("generation_id"), 1);
    write_cpu();
    for (u32 gpu = 0; gpu < options()->gpus; gpu++)
        write_gpu(gpu);

    /* This fails if another process has written the same tree meanwhile. */
    if (rename(draft, folder))
        nftw(draft, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

static void find_or_write_tree(void) {
    Dl_info library;
    if (!dladdr(&folder, &library))
        die("cannot find the simulator's own file");
    char *path = text("%s", library.dli_fname);
    folder = text("%s/topology-%ldcpus-%ux%u-%s-bar-%x", dirname(path),
                  sysconf(_SC_NPROCESSORS_ONLN), options()->gpus, options()->gfx_version,
                  options()->small_bar ? "small" : "large", capability());
    free(path);
    if (access(folder, F_OK))
        write_tree();
}

const char *topology_folder(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_or_write_tree);
    return folder;
}
