/* Records which addresses each GPU may touch, and which bytes they lead to. */
#include "sim.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

/* The mappings are sorted by address, and none overlaps another. */
struct table {
    struct mapping *mappings;
    size_t count;
    size_t capacity;
};

static struct table tables[MAX_GPUS];

/* This holds the program's memory that every GPU sees at its own address (SVM). The runtime never
 * takes such a range back: KFD drops it when the program unmaps the memory. Here a GPU that touches
 * it after that ends the process with SIGSEGV. */
static struct table shared;

static u64 end_of(const struct mapping *mapping) {
    return mapping->address + mapping->size;
}

/* Returns the index of the first mapping that ends after the address. */
static size_t search(const struct table *table, u64 address) {
    size_t low = 0;
    size_t high = table->count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (end_of(&table->mappings[middle]) <= address)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

/* Returns the first mapping that overlaps the range, or NULL. */
static struct mapping *overlap(const struct table *table, u64 address, u64 size) {
    size_t index = search(table, address);
    if (index == table->count || table->mappings[index].address >= address + size)
        return NULL;
    return &table->mappings[index];
}

static int insert(struct table *table, struct mapping mapping) {
    if (overlap(table, mapping.address, mapping.size))
        return EINVAL;
    if (table->count == table->capacity) {
        size_t capacity = 2 * table->capacity + 1;
        struct mapping *grown = reallocarray(table->mappings, capacity, sizeof mapping);
        if (!grown)
            return ENOMEM;
        table->mappings = grown;
        table->capacity = capacity;
    }
    size_t index = search(table, mapping.address);
    struct mapping *place = &table->mappings[index];
    memmove(place + 1, place, (table->count - index) * sizeof mapping);
    *place = mapping;
    table->count++;
    return 0;
}

static void erase(struct table *table, struct mapping *mapping) {
    size_t index = mapping - table->mappings;
    table->count--;
    memmove(mapping, mapping + 1, (table->count - index) * sizeof *mapping);
}

int page_table_insert(u32 gpu, struct mapping mapping) {
    return insert(&tables[gpu], mapping);
}

void page_table_remove(u32 gpu, u64 address) {
    struct mapping *mapping = overlap(&tables[gpu], address, 1);
    if (mapping && mapping->address == address)
        erase(&tables[gpu], mapping);
}

struct mapping page_table_find(u32 gpu, u64 address) {
    const struct mapping *mapping = overlap(&tables[gpu], address, 1);
    if (!mapping)
        mapping = overlap(&shared, address, 1);
    return mapping ? *mapping : (struct mapping){0};
}

int page_table_share(struct kfd_ioctl_svm_args *args) {
    if (!options()->svm || args->op != KFD_IOCTL_SVM_OP_SET_ATTR)
        return EINVAL;

    /* The new range absorbs those that it overlaps. */
    u64 start = args->start_addr;
    u64 end = start + args->size;
    for (struct mapping *old; (old = overlap(&shared, start, end - start));) {
        start = MIN(start, old->address);
        if (end_of(old) > end)
            end = end_of(old);
        erase(&shared, old);
    }
    struct mapping mapping = {
        .address = start,
        .size = end - start,
        .bytes = (u8 *)start,
        .writable = true,
        .coherent = true,
    };
    return insert(&shared, mapping);
}
