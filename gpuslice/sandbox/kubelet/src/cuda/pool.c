/* Memory pools. A pool's reserve is what the card is charged, and it outlasts the allocations that made it grow. */
#include "cuda.h"

#define CHUNK (32 * MIB)

enum { RELEASE_THRESHOLD = 4, RESERVED_NOW, RESERVED_HIGH, USED_NOW, USED_HIGH };

/* Freed on a stream that nobody has waited for since, so only that stream can reuse it. */
typedef struct Pending {
    Stream *stream;
    u64 bytes;
    struct Pending *next;
} Pending;

struct Pool {
    /* NULL unless its memory is charged to one. */
    Device *device;
    bool managed, destroyed;
    u64 reserved, used, threshold, reserved_high, used_high;
    Pending *pending;
    Pool *next;
};

typedef struct {
    int type, handle_types;
    Location location;
} Properties;

static Pool *pools;

static Pool *new_pool(Device *device, u64 threshold) {
    Pool *pool = malloc(sizeof *pool);
    *pool = (Pool){.device = device, .threshold = threshold, .next = pools};
    return pools = pool;
}

static int check_pool(const Pool *pool) {
    DRIVER;
    for (Pool *p = pools; p; p = p->next)
        if (p == pool && !p->destroyed) return OK;
    return INVALID_VALUE;
}

static Pool *default_pool(Device *d) { return d->default_pool = d->default_pool ?: new_pool(d, 0); }
static Pool *current_pool(Device *d) { return d->current_pool ?: default_pool(d); }
static Pool *graph_pool(Device *d) { return d->graph_pool = d->graph_pool ?: new_pool(d, ~0ULL); }

bool is_managed(const Allocation *a) { return a->kind == MANAGED || (a->pool && a->pool->managed); }

static Pending *pending_on(Pool *pool, Stream *stream) {
    for (Pending *p = pool->pending; p; p = p->next)
        if (p->stream == stream) return p;
    Pending *p = malloc(sizeof *p);
    *p = (Pending){stream, 0, pool->pending};
    return pool->pending = p;
}

static u64 occupied(const Pool *pool) {
    u64 bytes = pool->used;
    for (Pending *p = pool->pending; p; p = p->next) bytes += p->bytes;
    return bytes;
}

static void trim(Pool *pool, u64 keep) {
    u64 kept = round_up(MAX(occupied(pool), MIN(keep, pool->reserved)), CHUNK);
    if (pool->device && kept < pool->reserved) give_back(pool->device, pool->reserved - kept);
    pool->reserved = kept;
}

int take_from_pool(Allocation *a, Stream *stream) {
    Pool *pool = a->pool;
    Pending *own = pending_on(pool, stream);
    u64 reused = MIN(own->bytes, a->size);
    u64 growth = round_up(left_of(occupied(pool) - reused + a->size, pool->reserved), CHUNK);
    if (growth && pool->device) TRY(take(pool->device, growth));
    own->bytes -= reused;
    pool->reserved += growth;
    pool->used += a->size;
    pool->reserved_high = MAX(pool->reserved_high, pool->reserved);
    pool->used_high = MAX(pool->used_high, pool->used);
    a->taken = true;
    if (growth && pool->device && ledger->allocation_ns) pause_ns(ledger->allocation_ns);
    return OK;
}

void return_to_pool(Allocation *a, Stream *stream) {
    a->taken = false;
    a->pool->used -= a->size;
    if (stream) pending_on(a->pool, stream)->bytes += a->size;
    if (a->pool->destroyed) trim(a->pool, 0);
}

void settle_pools(Context *context, Stream *stream) {
    for (Pool *pool = pools; pool; pool = pool->next) {
        for (Pending *p = pool->pending; p; p = p->next)
            if (stream ? p->stream == stream : p->stream->context == context) p->bytes = 0;
        if (!pool->device || pool->device == context->device) trim(pool, pool->threshold);
    }
}

static int allocate_async(void **address, size_t size, Pool *pool, Stream *stream) {
    TRY(address ? OK : INVALID_VALUE);
    if (!size) return *address = NULL, OK;
    Allocation *a, wanted = {.kind = stream->capture ? GRAPH : POOLED, .size = size, .pool = pool};
    if (stream->capture && pool->device) wanted.pool = graph_pool(pool->device);
    TRY(allocate(wanted, &a));
    int error = stream->capture ? capture(stream, 0, a, NULL) : take_from_pool(a, stream);
    if (error) return release(a), error;
    *address = a->address;
    return OK;
}

int cuMemAllocAsync(void **address, size_t size, Stream *stream) {
    STREAM(stream);
    LOCKED;
    return allocate_async(address, size, current_pool(stream->context->device), stream);
}

int cuMemAllocFromPoolAsync(void **address, size_t size, Pool *pool, Stream *stream) {
    STREAM(stream);
    LOCKED;
    return check_pool(pool) ?: allocate_async(address, size, pool, stream);
}

int cuMemFreeAsync(void *address, Stream *stream) {
    STREAM(stream);
    if (!address) return OK;
    LOCKED;
    Allocation *a = find_allocation(address);
    TRY(a && a->address == address && a->kind <= GRAPH ? OK : INVALID_VALUE);
    if (stream->capture) return a->kind == GRAPH ? capture(stream, 0, NULL, a) : INVALID_VALUE;
    TRY(a->pool && !a->taken ? INVALID_VALUE : OK);
    if (a->pool) return_to_pool(a, stream);
    if (a->kind != GRAPH) release(a);
    return OK;
}

int cuMemAllocAsync_ptsz(void **address, size_t size, Stream *stream) {
    return cuMemAllocAsync(address, size, PER_THREAD(stream));
}
int cuMemAllocFromPoolAsync_ptsz(void **address, size_t size, Pool *pool, Stream *stream) {
    return cuMemAllocFromPoolAsync(address, size, pool, PER_THREAD(stream));
}
int cuMemFreeAsync_ptsz(void *address, Stream *stream) { return cuMemFreeAsync(address, PER_THREAD(stream)); }

int cuDeviceGetDefaultMemPool(Pool **pool, int device) {
    DEVICE(device);
    LOCKED;
    return pool ? *pool = default_pool(&devices[device]), OK : INVALID_VALUE;
}

int cuDeviceGetMemPool(Pool **pool, int device) {
    DEVICE(device);
    LOCKED;
    return pool ? *pool = current_pool(&devices[device]), OK : INVALID_VALUE;
}

int cuDeviceSetMemPool(int device, Pool *pool) {
    DEVICE(device);
    LOCKED;
    TRY(check_pool(pool) ?: pool->device == &devices[device] ? OK : INVALID_VALUE);
    devices[device].current_pool = pool;
    return OK;
}

int cuMemPoolCreate(Pool **pool, const Properties *properties) {
    DRIVER;
    TRY(pool && properties && (properties->type == PINNED_TYPE || properties->type == MANAGED_TYPE) ? OK
                                                                                                    : INVALID_VALUE);
    LOCKED;
    Device *device;
    bool managed = properties->type == MANAGED_TYPE;
    if (!managed || properties->location.type) TRY(locate(properties->location, &device));
    *pool = new_pool(managed ? NULL : device, 0);
    (*pool)->managed = managed;
    return OK;
}

int cuMemPoolDestroy(Pool *pool) {
    LOCKED;
    TRY(check_pool(pool) ?: pool->device && pool == pool->device->default_pool ? INVALID_VALUE : OK);
    if (pool->device && pool == pool->device->current_pool) pool->device->current_pool = NULL;
    pool->destroyed = true;
    trim(pool, pool->threshold = 0);
    return OK;
}

int cuMemPoolTrimTo(Pool *pool, size_t keep) {
    LOCKED;
    return check_pool(pool) ?: (trim(pool, keep), OK);
}

int cuDeviceGraphMemTrim(int device) {
    DEVICE(device);
    LOCKED;
    return trim(graph_pool(&devices[device]), 0), OK;
}

int cuMemPoolGetAttribute(Pool *pool, int attribute, u64 *value) {
    LOCKED;
    TRY(forbid_in_capture());
    TRY(check_pool(pool) ?: value && attribute >= RELEASE_THRESHOLD && attribute <= USED_HIGH ? OK : INVALID_VALUE);
    u64 values[] = {pool->threshold, pool->reserved, pool->reserved_high, pool->used, pool->used_high};
    *value = values[attribute - RELEASE_THRESHOLD];
    return OK;
}

int cuMemPoolSetAttribute(Pool *pool, int attribute, const u64 *value) {
    LOCKED;
    TRY(check_pool(pool) ?: value && attribute == RELEASE_THRESHOLD ? OK : INVALID_VALUE);
    pool->threshold = *value;
    return OK;
}
