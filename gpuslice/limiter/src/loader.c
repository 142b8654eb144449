/* Calls nothing: an allocator or a sanitizer may be looking up the very function that it would call. */
#include "loader.h"

#include <link.h>
#include <stddef.h>

UNSANITIZED static const void *table_of(const struct link_map *library, Elf64_Sxword tag) {
    for (const Elf64_Dyn *entry = library->l_ld; entry && entry->d_tag; entry++) {
        Elf64_Addr address = entry->d_un.d_ptr;
        /* The loader has added the base, unless the section is read-only. */
        if (entry->d_tag == tag) return (const void *)(address < library->l_addr ? address + library->l_addr : address);
    }
    return NULL;
}

UNSANITIZED static void *defined_in(const struct link_map *library, const char *name) {
    const struct {
        unsigned buckets, first_symbol, filter_words, filter_shift;
        Elf64_Xword filter[];
    } *hashes = table_of(library, DT_GNU_HASH);
    if (!hashes || !hashes->buckets) return NULL;
    const Elf64_Sym *symbols = table_of(library, DT_SYMTAB);
    const char *names = table_of(library, DT_STRTAB);
    const unsigned *buckets = (const void *)(hashes->filter + hashes->filter_words), *chain = buckets + hashes->buckets;
    unsigned hash = 5381;
    for (const char *letter = name; *letter; letter++) hash = hash * 33 + *letter;
    /* The lowest bit marks the last symbol of a bucket. */
    for (unsigned i = buckets[hash % hashes->buckets]; i; i = chain[i - hashes->first_symbol] & 1 ? 0 : i + 1) {
        const char *found = names + symbols[i].st_name, *wanted = name;
        while (*wanted && *found == *wanted) found++, wanted++;
        if (*found == *wanted && symbols[i].st_shndx) return (void *)(library->l_addr + symbols[i].st_value);
    }
    return NULL;
}

UNSANITIZED void *loader_function(const char *name) {
    /* Others may replace dlsym too, so glibc's library is known by a function that nobody replaces. */
    for (const struct link_map *library = _r_debug.r_map; library; library = library->l_next)
        if (defined_in(library, "dladdr1")) return defined_in(library, name);
    return NULL;
}
