/* Writes to standard error: why the process must end, and, if asked, what the GPUs did. */
#include "sim.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define PREFIX "simulated GPU: "

/* There is room for every kind of packet and every kernel. */
static struct count {
    const char *name;
    u64 times;
} counts[64];

static pthread_mutex_t counts_lock = PTHREAD_MUTEX_INITIALIZER;

void die(const char *format, ...) {
    char message[512];
    va_list values;
    va_start(values, format);
    vsnprintf(message, sizeof message, format, values);
    va_end(values);
    fprintf(stderr, PREFIX "%s\n", message);
    abort();
}

void log_work(const char *name) {
    if (options()->log == LOG_NOTHING)
        return;
    if (options()->log == LOG_TRACE)
        fprintf(stderr, PREFIX "%s\n", name);

    pthread_mutex_lock(&counts_lock);
    for (struct count *count = counts; count < counts + LENGTH(counts); count++) {
        if (!count->name)
            count->name = name;
        if (!strcmp(count->name, name)) {
            count->times++;
            break;
        }
    }
    pthread_mutex_unlock(&counts_lock);
}

__attribute__((destructor)) static void print_counts(void) {
    /* After a fork the counts are the parent's, and their lock may be held for ever. */
    if (device_is_inherited())
        return;
    pthread_mutex_lock(&counts_lock);
    for (size_t i = 0; i < LENGTH(counts) && counts[i].name; i++)
        fprintf(stderr, PREFIX "%8lu %s\n", counts[i].times, counts[i].name);
    pthread_mutex_unlock(&counts_lock);
}
