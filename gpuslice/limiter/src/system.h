/* The clock, the log, and the one lock of this process. */
#pragma once
#include "nvidia.h"

#if defined(__aarch64__) && !defined(__clang__) && __GNUC__ >= 10
/* gcc's helpers for atomics would bring a constructor. */
#pragma GCC target("no-outline-atomics")
#endif

#define MIB (1ULL << 20)
#define MILLISECOND 1000000ULL
#define SECOND (1000 * MILLISECOND)

/* Nanoseconds of CLOCK_MONOTONIC, which the plugin shares. */
u64 now(void);
void sleep_for(u64 nanoseconds);

/* Writes one line to standard error. */
__attribute__((format(printf, 1, 2))) void say(const char *format, ...);
#define SAY_ONCE(...)                                                                                                  \
    do {                                                                                                               \
        static _Atomic int said;                                                                                       \
        if (!said && !said++) say(__VA_ARGS__);                                                                        \
    } while (0)

/* Guards this process's own variables. No process ever waits for a lock of another's. */
void lock(void);
void unlock(void);

/* Each drops, in the child of a fork, what belongs to the parent. */
void forget_slot(void);
void forget_joining(void);
void forget_nvml(void);
void forget_managed(void);
void forget_pools(void);

static inline u64 smaller(u64 a, u64 b) { return a < b ? a : b; }

/* Saturates, so that an absurd size cannot wrap round to a small one. */
static inline u64 round_up(u64 bytes, u64 unit) { return bytes > -unit ? -unit : (bytes + unit - 1) / unit * unit; }
