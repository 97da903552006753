/* Tells which kernel a launch names. The launch holds only the address of a kernel's descriptor.
 *
 * The runtime loads a code object whole, so its ELF header and dynamic symbols are in GPU memory
 * before the descriptor. The descriptor's symbol is the kernel's name with ".kd" added. */
#include "sim.h"

#include <elf.h>
#include <hsa/amd_hsa_kernel_code.h>
#include <string.h>

#define DESCRIPTOR_SUFFIX ".kd"

/* Returns the name of the symbol at this offset in a loaded code object, or NULL. */
static const char *symbol_at(const u8 *image, u64 offset) {
    const Elf64_Ehdr *header = (const void *)image;
    const Elf64_Phdr *segments = (const void *)(image + header->e_phoff);
    const Elf64_Dyn *entry = NULL;
    for (u32 i = 0; i < header->e_phnum; i++)
        if (segments[i].p_type == PT_DYNAMIC)
            entry = (const void *)(image + segments[i].p_vaddr);

    const Elf64_Sym *symbols = NULL;
    const char *names = NULL;
    const struct { u32 buckets, symbols; } *hash_counts = NULL;
    for (; entry && entry->d_tag != DT_NULL; entry++) {
        const void *table = image + entry->d_un.d_ptr;
        if (entry->d_tag == DT_SYMTAB)
            symbols = table;
        else if (entry->d_tag == DT_STRTAB)
            names = table;
        else if (entry->d_tag == DT_HASH)
            hash_counts = table;
    }
    if (!symbols || !names || !hash_counts)
        return NULL;

    for (u32 i = 0; i < hash_counts->symbols; i++)
        if (symbols[i].st_value == offset)
            return names + symbols[i].st_name;
    return NULL;
}

static const char *name_from_elf(u32 gpu, u64 descriptor) {
    struct mapping mapping = page_table_find(gpu, descriptor);
    u64 offset = descriptor - mapping.address;
    for (int64_t start = offset / PAGE * PAGE; start >= 0; start -= PAGE)
        if (!memcmp(mapping.bytes + start, ELFMAG, SELFMAG))
            return symbol_at(mapping.bytes + start, offset - start);
    return NULL;
}

/* The HSA runtime's three kernels are in no code object. Their register counts tell them apart. */
static const char *name_from_registers(const amd_kernel_code_t *code) {
    static const struct {
        const char *symbol;
        u32 scalar_granules;
        u32 vector_granules;
    } known[] = {
        {"CopyAligned" DESCRIPTOR_SUFFIX, .scalar_granules = 3, .vector_granules = 2},
        {"CopyMisaligned" DESCRIPTOR_SUFFIX, .scalar_granules = 2, .vector_granules = 2},
        {"Fill" DESCRIPTOR_SUFFIX, .scalar_granules = 2, .vector_granules = 1},
    };
    u32 resources = code->compute_pgm_rsrc1;
    u32 scalar =
        AMD_HSA_BITS_GET(resources, AMD_COMPUTE_PGM_RSRC_ONE_GRANULATED_WAVEFRONT_SGPR_COUNT);
    u32 vector =
        AMD_HSA_BITS_GET(resources, AMD_COMPUTE_PGM_RSRC_ONE_GRANULATED_WORKITEM_VGPR_COUNT);
    for (size_t i = 0; i < LENGTH(known); i++)
        if (known[i].scalar_granules == scalar && known[i].vector_granules == vector)
            return known[i].symbol;
    return NULL;
}

static const struct kernel *find(const struct kernel *list, const char *symbol) {
    for (; list->name; list++) {
        size_t length = strlen(list->name);
        if (!strncmp(symbol, list->name, length) && !strcmp(symbol + length, DESCRIPTOR_SUFFIX))
            return list;
    }
    return NULL;
}

const struct kernel *kernel_at(u32 gpu, u64 descriptor) {
    enum { DESCRIPTOR_SIZE = 64 };
    const amd_kernel_code_t *code = gpu_readable(gpu, descriptor, DESCRIPTOR_SIZE);
    const char *symbol = name_from_elf(gpu, descriptor) ?: name_from_registers(code);
    if (!symbol)
        die("cannot tell which kernel is at %#lx", descriptor);
    const struct kernel *kernel = find(rocm_kernels, symbol) ?: find(hipfile_kernels, symbol);
    if (!kernel)
        die("it runs no GPU instructions, and has no imitation of the kernel %s", symbol);
    return kernel;
}
