/* Streams and kernels. A kernel runs for as many microseconds as its first parameter, a uint64, says. */
#include "cuda.h"

enum { NON_BLOCKING = 1, SHORTEST_WAIT_NS = 20000 };

typedef struct {
    unsigned grid[3], block[3], shared;
    Stream *stream;
} Launch;

static _Thread_local Stream *per_thread[MOST_CARDS / 8];

static Stream *new_stream(bool blocking) {
    /* They stay listed, so that a leak checker does not report them. */
    static struct Made {
        Stream stream;
        struct Made *next;
    } *all;
    LOCKED;
    struct Made *made = malloc(sizeof *made);
    *made = (struct Made){{.context = current, .blocking = blocking}, all};
    return &(all = made)->stream;
}

static Stream *own_stream(void) {
    Stream **s = per_thread, **last = s + sizeof per_thread / sizeof *s - 1;
    while (s < last && *s && (*s)->context != current) s++;
    return *s && (*s)->context == current ? *s : (*s = new_stream(true));
}

/* The legacy stream would wait for a blocking stream, and cannot while that is captured. */
static int check_legacy(void) {
    LOCKED;
    for (Stream *s = capturing; s; s = s->next_capturing)
        if (s->blocking && s->context == current) return STREAM_CAPTURE_IMPLICIT;
    return OK;
}

static int resolve(Stream **stream) {
    DRIVER;
    if ((uintptr_t)*stream > 2) return (*stream)->destroyed ? INVALID_HANDLE : check_context((*stream)->context);
    CONTEXT;
    *stream = (uintptr_t)*stream == 2 ? own_stream() : &current->legacy;
    return OK;
}

int find_stream(Stream **stream) {
    TRY(resolve(stream));
    return capturing && *stream == &(*stream)->context->legacy ? check_legacy() : OK;
}

static u64 work_before(Device *device, u64 submitted) {
    if (device->client->done >= submitted) return 0;
    lock_ledger();
    take_turns(device->client->device);
    u64 left = left_of(submitted, device->client->done);
    unlock_ledger();
    return left;
}

void wait_for(Device *device, u64 submitted) {
    for (u64 left; (left = work_before(device, submitted));) pause_ns(MAX(left, SHORTEST_WAIT_NS));
}

/* Returns at once, unless the queue is full. */
int submit(Stream *stream, u64 duration) {
    Device *d = stream->context->device;
    if (!duration) return OK;
    while (work_before(d, d->queue[d->launches % QUEUE_DEPTH])) wait_for(d, d->queue[d->launches % QUEUE_DEPTH]);
    lock_ledger();
    take_turns(d->client->device);
    stream->submitted = d->queue[d->launches++ % QUEUE_DEPTH] = d->client->submitted += duration;
    if (stream->blocking) stream->context->legacy.submitted = stream->submitted;
    unlock_ledger();
    return OK;
}

static int enqueue(void *function, Stream *stream, void **parameters) {
    STREAM(stream);
    TRY(function ? OK : INVALID_HANDLE);
    u64 duration = parameters && *parameters ? *(u64 *)*parameters * 1000 : 0;
    if (!duration && !stream->capture) return OK;
    LOCKED;
    return stream->capture ? capture(stream, duration, NULL, NULL) : submit(stream, duration);
}

/* Benchmarks measure nanoseconds over an empty launch, so that makes no further call. */
static inline int launch(void *function, Stream *stream, void **parameters) {
    bool empty = !parameters || !*parameters || !*(u64 *)*parameters;
    if (empty && function && (uintptr_t)stream <= 2 && !capturing) return check_context(current);
    return enqueue(function, stream, parameters);
}

#define SHAPE unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz, unsigned shared

int cuLaunchKernel(void *function, SHAPE, Stream *stream, void **parameters, void **extra) {
    return launch(function, stream, parameters);
}
int cuLaunchKernel_ptsz(void *function, SHAPE, Stream *stream, void **parameters, void **extra) {
    return launch(function, PER_THREAD(stream), parameters);
}
int cuLaunchCooperativeKernel(void *function, SHAPE, Stream *stream, void **parameters) {
    return launch(function, stream, parameters);
}
int cuLaunchCooperativeKernel_ptsz(void *function, SHAPE, Stream *stream, void **parameters) {
    return launch(function, PER_THREAD(stream), parameters);
}
int cuLaunchKernelEx(const Launch *how, void *function, void **parameters, void **extra) {
    DRIVER;
    return how ? launch(function, how->stream, parameters) : INVALID_VALUE;
}
int cuLaunchKernelEx_ptsz(const Launch *how, void *function, void **parameters, void **extra) {
    DRIVER;
    return how ? launch(function, PER_THREAD(how->stream), parameters) : INVALID_VALUE;
}

int cuStreamCreate(Stream **stream, unsigned flags) {
    CONTEXT;
    return stream && flags <= NON_BLOCKING ? *stream = new_stream(!flags), OK : INVALID_VALUE;
}

int cuStreamDestroy_v2(Stream *stream) {
    STREAM(stream);
    TRY(stream == &stream->context->legacy ? INVALID_HANDLE : OK);
    stream->destroyed = true;
    return OK;
}

int cuStreamGetCtx(Stream *stream, Context **context) {
    TRY(resolve(&stream));
    return context ? *context = stream->context, OK : INVALID_VALUE;
}

int cuStreamGetCtx_v2(Stream *stream, Context **context, void **green) {
    if (green) *green = NULL;
    return cuStreamGetCtx(stream, context);
}
ALIAS(cuStreamGetCtx_ptsz, cuStreamGetCtx);
ALIAS(cuStreamGetCtx_v2_ptsz, cuStreamGetCtx_v2);

int cuStreamQuery(Stream *stream) {
    STREAM(stream);
    LOCKED;
    return work_before(stream->context->device, stream->submitted) ? NOT_READY : OK;
}

int cuStreamSynchronize(Stream *stream) {
    STREAM(stream);
    LOCKED;
    if (stream->capture) return stream->invalidated = true, STREAM_CAPTURE_UNSUPPORTED;
    TRY(forbid_in_capture());
    wait_for(stream->context->device, stream->submitted);
    settle_pools(stream->context, stream);
    return OK;
}

int cuStreamQuery_ptsz(Stream *stream) { return cuStreamQuery(PER_THREAD(stream)); }
int cuStreamSynchronize_ptsz(Stream *stream) { return cuStreamSynchronize(PER_THREAD(stream)); }

int cuCtxSynchronize_v2(Context *context) {
    context = context ?: current;
    TRY(check_context(context));
    LOCKED;
    for (Stream *s = capturing; s; s = s->next_capturing)
        if (s->context == context) return s->invalidated = true, STREAM_CAPTURE_UNSUPPORTED;
    wait_for(context->device, context->device->client->submitted);
    settle_pools(context, NULL);
    return OK;
}

int cuCtxSynchronize(void) { return cuCtxSynchronize_v2(NULL); }
