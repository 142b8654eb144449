/* Hooks the stream-ordered allocators. They take memory from the card only when their pool must grow. */
#include "account.h"
#include "driver.h"
#include "folder.h"
#include "managed.h"
#include "table.h"

/* A pool grows by multiples of this. */
#define CHUNK (32 * MIB)

typedef struct {
    const char *call;
    Handle stream, pool;
    u64 bytes;
    /* Set by `admit_growth`. */
    int card;
    u64 reserved, growth;
} Request;

/* Before CUDA 13, a pool cannot be asked where its memory is. */
static Table created_pools;

void forget_pools(void) { created_pools = (Table){0}; }

int cuMemPoolCreate(Handle *pool, const Placement *placement) {
    int error = DRIVER(cuMemPoolCreate, pool, placement);
    if (error) return error;
    Entry destroyed;
    table_take(&created_pools, (u64)*pool, &destroyed);
    table_add(&created_pools, (Entry){.address = (u64)*pool, .card = card_of_placement(placement)});
    return error;
}

static int card_of_pool(Handle pool) {
    int devices = 0;
    Handle usual;
    Entry entry;
    DRIVER(cuDeviceGetCount, &devices);
    for (int device = 0; device < devices; device++)
        if (!DRIVER(cuDeviceGetDefaultMemPool, &usual, device) && usual == pool) return card_of_device(device);
    return table_find(&created_pools, (u64)pool, &entry) ? entry.card : UNLIMITED;
}

/* A stream need not belong to the current context, but that is the best guess. Returns -1 with neither. */
static int device_of_stream(Handle stream) {
    Handle context;
    int device = -1;
    bool pushed = !DRIVER(cuStreamGetCtx, stream, &context) && !DRIVER(cuCtxPushCurrent_v2, context);
    DRIVER(cuCtxGetDevice, &device);
    if (pushed) DRIVER(cuCtxPopCurrent_v2, &context);
    return device;
}

static u64 pool_bytes(Handle pool, int attribute) {
    u64 bytes = 0;
    return !pool || DRIVER(cuMemPoolGetAttribute, pool, attribute, &bytes) ? 0 : bytes;
}

/* With no pool named, the request is for the current pool of the stream's device. */
static bool admit_growth(Request *request) {
    if (request->pool) {
        request->card = card_of_pool(request->pool);
    } else {
        int device = device_of_stream(request->stream);
        request->card = card_of_device(device);
        if (request->card >= 0) DRIVER(cuDeviceGetMemPool, &request->pool, device);
    }
    if (request->card == UNLIMITED) return true;
    request->reserved = pool_bytes(request->pool, POOL_RESERVED);
    u64 unused = request->reserved - smaller(pool_bytes(request->pool, POOL_USED), request->reserved);
    request->growth = round_up(request->bytes - smaller(unused, request->bytes), CHUNK);
    return !request->growth || admit(request->card, request->growth, request->call);
}

/* A managed pool's pages are not on the card until they are touched, so it is safe to decide afterwards. */
static bool admit_if_managed(const Request *request, u64 pointer) {
    if (!is_managed(pointer)) return true;
    int card = card_of_device(device_of_stream(request->stream));
    if (!admit(card, request->bytes, request->call)) return false;
    hold_managed(card, pointer, request->bytes);
    return !settle(card, request->bytes, 0);
}

/* A pool can grow further than expected: what one stream has freed, another may not reuse yet. */
static bool grew_within_share(const Request *request) {
    return pool_bytes(request->pool, POOL_RESERVED) <= request->reserved + request->growth ||
           still_fits(request->card, request->call);
}

static int finish(const Request *request, u64 *pointer, int error) {
    if (request->growth) settle(request->card, request->growth, error);
    if (error || !request->bytes) return error;
    if (request->card == UNLIMITED ? admit_if_managed(request, *pointer) : grew_within_share(request)) return error;
    DRIVER(cuMemFreeAsync, *pointer, request->stream);
    DRIVER(cuStreamSynchronize, request->stream);
    DRIVER(cuMemPoolTrimTo, request->pool, request->reserved);
    *pointer = 0;
    return CUDA_OUT_OF_MEMORY;
}

/* For the library's own calls. Reading a pool's attributes, or waiting, would invalidate another stream's capture. */
#define BESIDE_CAPTURE(call)                                                                                           \
    ({                                                                                                                 \
        int mode = CAPTURE_RELAXED, failed = DRIVER(cuThreadExchangeStreamCaptureMode, &mode), result = call;          \
        if (!failed) DRIVER(cuThreadExchangeStreamCaptureMode, &mode);                                                 \
        result;                                                                                                        \
    })

/* While a stream is capturing, the call only adds a node to a graph. */
#define ALLOCATE(name, on_stream, from_pool, ...)                                                                      \
    Request request = {.call = __func__, .stream = on_stream, .pool = from_pool, .bytes = bytes};                      \
    if (!folder()->cards || is_capturing(request.stream)) return DRIVER(name, __VA_ARGS__);                            \
    if (!BESIDE_CAPTURE(admit_growth(&request))) return CUDA_OUT_OF_MEMORY;                                            \
    int error = DRIVER(name, __VA_ARGS__);                                                                             \
    return BESIDE_CAPTURE(finish(&request, pointer, error))

int cuMemAllocAsync(u64 *pointer, size_t bytes, Handle stream) {
    ALLOCATE(cuMemAllocAsync, stream, NULL, pointer, bytes, stream);
}

int cuMemAllocAsync_ptsz(u64 *pointer, size_t bytes, Handle stream) {
    ALLOCATE(cuMemAllocAsync_ptsz, per_thread(stream), NULL, pointer, bytes, stream);
}

int cuMemAllocFromPoolAsync(u64 *pointer, size_t bytes, Handle pool, Handle stream) {
    ALLOCATE(cuMemAllocFromPoolAsync, stream, pool, pointer, bytes, pool, stream);
}

int cuMemAllocFromPoolAsync_ptsz(u64 *pointer, size_t bytes, Handle pool, Handle stream) {
    ALLOCATE(cuMemAllocFromPoolAsync_ptsz, per_thread(stream), pool, pointer, bytes, pool, stream);
}
