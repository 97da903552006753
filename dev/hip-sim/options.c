/* Reads the HIPFILE_SIM_* variables, once. A value that makes no sense ends the process, so that a
 * test cannot pass on a machine other than the one that it asked for. */
#include "sim.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static struct options chosen;

/* Returns the place of the variable's value among the words. The first word is the default. */
static u32 one_of(const char *variable, const char *const words[]) {
    const char *value = getenv(variable);
    if (!value)
        return 0;
    for (u32 i = 0; words[i]; i++)
        if (!strcmp(value, words[i]))
            return i;
    die("%s cannot be \"%s\"", variable, value);
}
#define ONE_OF(variable, ...) one_of(variable, (const char *const[]){__VA_ARGS__, NULL})

static bool flag(const char *variable) {
    return ONE_OF(variable, "0", "1");
}

static u32 gpu_count(void) {
    const char *value = getenv("HIPFILE_SIM_GPUS");
    int count = value ? atoi(value) : 1;
    if (count < 1 || count > MAX_GPUS)
        die("HIPFILE_SIM_GPUS must be from 1 to %d", MAX_GPUS);
    return count;
}

/* An architecture's name ends with two hexadecimal digits, and the major version is before them. */
static u32 gfx_version(void) {
    const char *name = getenv("HIPFILE_SIM_GFX") ?: "gfx942";
    const char *format = strlen(name) == strlen("gfx942") ? "gfx%1u%1x%1x%n" : "gfx%2u%1x%1x%n";
    u32 major, minor, stepping;
    int used = 0;
    if (sscanf(name, format, &major, &minor, &stepping, &used) != 3 || name[used])
        die("HIPFILE_SIM_GFX must be a name such as gfx942, not \"%s\"", name);
    return major * 10000 + minor * 100 + stepping;
}

static void read_options(void) {
    chosen = (struct options){
        .gfx_version = gfx_version(),
        .gpus = gpu_count(),
        .small_bar = flag("HIPFILE_SIM_SMALL_BAR"),
        .svm = flag("HIPFILE_SIM_SVM"),
        .broken_copy = flag("HIPFILE_SIM_BROKEN_COPY"),
        /* These words are in the order of their enums. */
        .ais = ONE_OF("HIPFILE_SIM_AIS", "works", "unannounced", "no-route", "absent", "old-kernel"),
        .log = ONE_OF("HIPFILE_SIM_LOG", "nothing", "counts", "trace"),
    };
}

const struct options *options(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_options);
    return &chosen;
}
