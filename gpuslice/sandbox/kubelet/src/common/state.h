/* What the stand-in libraries know of the cards: a state file, which nvml.py writes. */
#pragma once
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MOST_CARDS = 64, MOST_INSTANCES = 64, MOST_LINES = 256, DRIVER_NOT_LOADED = 9, PATH_SIZE = 4200 };

typedef unsigned long long u64;

typedef struct {
    char uuid[96], model[96];
    u64 total, reserved;
    int numa, nvlink_group, mig, compute_mode, minor, error, memory_error, recovery_action, remap_failed, hangs;
    int samples_error;
} Card;

typedef struct {
    char uuid[96];
    u64 total;
    unsigned card, index, slices, gpu_instance, compute_instance;
    /* One that is not usable is listed only because this process may monitor MIG. */
    bool usable;
} Instance;

/* A process that a test has declared, and that need not exist. */
typedef struct {
    unsigned card, gpu_instance, pid;
    u64 bytes;
} Declared;

/* The part of a card's time that a test has declared a process to use. */
typedef struct {
    unsigned card, pid, percent;
} Work;

typedef struct {
    unsigned card, gpu_instance, code;
} Xid;

typedef struct {
    int init_error, driver;
    bool installed, may_monitor;
    unsigned cards, instances, processes, works, xids;
    Card card[MOST_CARDS];
    Instance instance[MOST_INSTANCES];
    Declared process[MOST_LINES];
    Work work[MOST_LINES];
    Xid xid[MOST_LINES];
} State;

#define MIB (1ULL << 20)
#define NO_INSTANCE (~0u)
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define ALIAS(name, target) __typeof__(target) name __attribute__((alias(#target)))
#define TRY(call)                                                                                                      \
    do {                                                                                                               \
        int error_ = (call);                                                                                           \
        if (error_) return error_;                                                                                     \
    } while (0)

void load(State *s);
bool may_open(const char *path);
/* Finds a file of an installed driver, in some folder above this library. */
bool find_installed(const char *name, char path[PATH_SIZE]);
/* The state file of a driver that is not installed. */
const char *state_path(void);
/* What the declared processes hold of a card, or of one of its instances. */
u64 declared_bytes(const State *s, unsigned card, const Instance *instance);

static inline u64 round_up(u64 size, u64 unit) { return (size + unit - 1) / unit * unit; }
static inline u64 left_of(u64 total, u64 used) { return used < total ? total - used : 0; }
static inline int cuda_version(int driver) { return driver >= 580 ? 13000 : 12080; }
