/* A stand-in for libnvidia-ml.so.1. Every call reads the state afresh, so a test can change the cards under a running
 * program. Layouts and return codes follow NVML's reference manual. */
#pragma once
#include "../common/ledger.h"

enum {
    OK = 0,
    UNINITIALIZED = 1,
    INVALID_ARGUMENT = 2,
    NOT_SUPPORTED = 3,
    NO_PERMISSION = 4,
    NOT_FOUND = 6,
    INSUFFICIENT_SIZE = 7,
    TIMEOUT = 10,
    FUNCTION_NOT_FOUND = 13,
    OPERATING_SYSTEM = 17,
    VERSION_MISMATCH = 25,
    UNKNOWN = 999,
};
enum { POLL_MS = 20 };

/* A card's index plus one, and above that, for a MIG instance, its own index plus one. */
typedef void *Handle;

static inline Handle handle_of(unsigned card) { return (Handle)(uintptr_t)(card + 1); }
static inline unsigned index_of(Handle handle) { return ((uintptr_t)handle & 0xffff) - 1; }
static inline Handle instance_handle(const Instance *i) { return (char *)handle_of(i->card) + ((i->index + 1) << 16); }
static inline u64 device_key(const Card *c, const Instance *i) { return key_of(i ? i->uuid : c->uuid); }

int open_driver(State *s);
/* Without `instance`, a MIG instance's handle is refused. */
int open_device(State *s, Handle handle, Instance **instance);

#define DRIVER                                                                                                         \
    State s;                                                                                                           \
    TRY(open_driver(&s))
#define OPEN(handle, instance)                                                                                         \
    State s;                                                                                                           \
    TRY(open_device(&s, handle, instance));                                                                            \
    unsigned at = index_of(handle);                                                                                    \
    Card *c = &s.card[at];                                                                                             \
    (void)c
#define CARD(handle) OPEN(handle, NULL)
/* A card or an instance. `mig` is NULL for a card. */
#define DEVICE(handle)                                                                                                 \
    Instance *mig;                                                                                                     \
    OPEN(handle, &mig)
