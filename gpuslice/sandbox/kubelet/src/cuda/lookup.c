/* cuGetProcAddress. As with the real one, every answer is the address of an exported symbol. */
#include <stdint.h>
#include <string.h>

enum { OK, INVALID_VALUE };
enum { FOUND, NOT_FOUND, VERSION_TOO_OLD };
enum { PER_THREAD_STREAM = 2 };

/* Only the addresses are needed here. */
#define ENTRY(name, suffix, since, variant) void name##suffix(void), name##suffix##variant(void);
#include "entries.h"
#undef ENTRY

int cuGetProcAddress(const char *name, void **function, int version, uint64_t flags);
int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *status);

static const struct {
    const char *name;
    int since;
    void *legacy, *per_thread;
} entries[] = {
    {"cuGetProcAddress", 11030, cuGetProcAddress, cuGetProcAddress},
    {"cuGetProcAddress", 12000, cuGetProcAddress_v2, cuGetProcAddress_v2},
#define ENTRY(name, suffix, since, variant) {#name, since, name##suffix, name##suffix##variant},
#include "entries.h"
};

int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *status) {
    if (!name || !function || flags > PER_THREAD_STREAM) return INVALID_VALUE;
    int outcome = NOT_FOUND;
    *function = NULL;
    for (unsigned i = 0; i < sizeof entries / sizeof *entries; i++) {
        if (strcmp(entries[i].name, name)) continue;
        if (entries[i].since <= version)
            *function = flags == PER_THREAD_STREAM ? entries[i].per_thread : entries[i].legacy;
        outcome = *function ? FOUND : VERSION_TOO_OLD;
    }
    if (status) *status = outcome;
    /* Older drivers answer an unknown name with success and NULL. */
    return outcome == NOT_FOUND && DRIVER_VERSION >= 595 ? INVALID_VALUE : OK;
}

int cuGetProcAddress(const char *name, void **function, int version, uint64_t flags) {
    return cuGetProcAddress_v2(name, function, version, flags, NULL);
}
