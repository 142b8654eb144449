/* A stand-in for libcuda.so.1. Its memory is the host's. Layouts and return codes follow CUDA's reference manual. */
#pragma once
#include "../common/ledger.h"

// clang-format off
#define ERRORS(X) \
    X(INVALID_VALUE, 1) X(OUT_OF_MEMORY, 2) X(NOT_INITIALIZED, 3) \
    X(NO_DEVICE, 100) X(INVALID_DEVICE, 101) X(INVALID_CONTEXT, 201) \
    X(INVALID_HANDLE, 400) X(ILLEGAL_STATE, 401) X(NOT_READY, 600) \
    X(CONTEXT_IS_DESTROYED, 709) X(STREAM_CAPTURE_UNSUPPORTED, 900) X(STREAM_CAPTURE_INVALIDATED, 901) \
    X(STREAM_CAPTURE_IMPLICIT, 906) X(UNKNOWN, 999)
// clang-format on
#define ENUMERATED(name, code) name = code,
enum { OK, ERRORS(ENUMERATED) };

enum { ON_DEVICE = 1, ON_HOST = 2, ON_THIS_NUMA_NODE = 4, PINNED_TYPE = 1, MANAGED_TYPE = 2, QUEUE_DEPTH = 1024 };

#define PAGE (2 * MIB)
/* No card or host has this much, and sizes below it can be rounded without overflow. */
#define TOO_MUCH (1ULL << 46)

typedef struct Allocation Allocation;
typedef struct Context Context;
typedef struct Device Device;
typedef struct Graph Graph;
typedef struct Pool Pool;
typedef struct Stream Stream;

typedef struct {
    int type, id;
} Location;

/* Streams and contexts are never freed, so that a stale handle is an error and no crash. */
struct Stream {
    Context *context;
    bool destroyed, blocking;
    /* The device's `submitted` after this stream's latest kernel. */
    u64 submitted;
    Graph *capture;
    int capture_mode;
    bool invalidated;
    pthread_t capturer;
    Stream *next_capturing;
};

struct Context {
    Device *device;
    bool active;
    unsigned retained;
    Stream legacy;
    /* The page that small allocations are now cut from. */
    Allocation *block;
};

struct Device {
    char uuid[96], card_uuid[96];
    u64 total, capacity;
    int error;
    Client *client;
    Context primary;
    Pool *default_pool, *current_pool, *graph_pool;
    /* Where each of the latest kernels ends. */
    u64 queue[QUEUE_DEPTH], launches;
};

typedef enum { LINEAR, MANAGED, POOLED, GRAPH, BLOCK, PHYSICAL, ARRAY, MIPMAP, MODULE } Kind;

/* The address is also the handle of an array, a module or physical memory. */
struct Allocation {
    char *address;
    u64 size, charged;
    Kind kind;
    Device *device;
    /* Destroying it frees this. */
    Context *context;
    /* A small allocation is part of a block, which counts its parts and the bytes that were cut. */
    Allocation *block;
    u64 parts, cut;
    Pool *pool;
    bool taken;
    Allocation *next, **link;
};

extern bool initialized;
extern Device devices[MOST_CARDS];
extern unsigned device_count;
extern _Thread_local Context *current;
extern Stream *capturing;

/* One lock covers the process's own state. LOCKED holds it to the end of the block. */
int lock(void);
void unlock(int *);
/* Leaves the lock for a while. */
void pause_ns(u64 duration);
#define LOCKED __attribute__((cleanup(unlock))) int locked_ = lock()
#define DRIVER TRY(initialized ? OK : NOT_INITIALIZED)
#define DEVICE(ordinal) TRY(!initialized ? NOT_INITIALIZED : (unsigned)(ordinal) >= device_count ? INVALID_DEVICE : OK)
#define CONTEXT TRY(check_context(current))
#define STREAM(stream) TRY(find_stream(&stream))
/* What the null stream means to a call whose name ends in _ptsz. */
#define PER_THREAD(stream) ((stream) ?: (Stream *)2)

static inline int check_context(const Context *c) {
    return !initialized ? NOT_INITIALIZED : !c ? INVALID_CONTEXT : !c->active ? CONTEXT_IS_DESTROYED : OK;
}

/* device.c */
int take(Device *device, u64 bytes);
void give_back(Device *device, u64 bytes);
/* Sets `device` to NULL for a place on the host. */
int locate(Location location, Device **device);

/* allocation.c */
int allocate(Allocation wanted, Allocation **made);
Allocation *find_allocation(const void *address);
void release(Allocation *allocation);
int release_handle(void *handle, Kind kind);
void release_all(Context *context);

/* pool.c */
int take_from_pool(Allocation *allocation, Stream *stream);
/* With no stream, the memory can be reused at once. */
void return_to_pool(Allocation *allocation, Stream *stream);
/* Follows a wait for one stream, or with none for all of the context's. */
void settle_pools(Context *context, Stream *stream);
bool is_managed(const Allocation *allocation);

/* stream.c */
int find_stream(Stream **stream);
int submit(Stream *stream, u64 duration);
void wait_for(Device *device, u64 submitted);

/* graph.c */
int capture(Stream *stream, u64 duration, Allocation *allocated, Allocation *freed);
/* Fails, and spoils the capture, if one is under way that forbids calls which might wait. */
int forbid_in_capture(void);
