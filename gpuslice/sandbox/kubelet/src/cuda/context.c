/* Contexts. Each takes some hundreds of MiB of a real card. */
#include "cuda.h"

#define CONTEXT_BYTES (300 * MIB)

enum { DEEPEST = 16 };

_Thread_local Context *current;
static _Thread_local Context *below[DEEPEST];
static _Thread_local unsigned depth;

static int activate(Context *c) {
    if (c->active) return OK;
    TRY(take(c->device, CONTEXT_BYTES));
    c->legacy = (Stream){.context = c};
    c->active = true;
    if (ledger->allocation_ns) pause_ns(ledger->allocation_ns);
    return OK;
}

static void deactivate(Context *c) {
    if (!c->active) return;
    c->active = false;
    settle_pools(c, NULL);
    release_all(c);
    give_back(c->device, CONTEXT_BYTES);
}

int cuCtxPushCurrent_v2(Context *context) {
    DRIVER;
    TRY(!context ? INVALID_CONTEXT : depth == DEEPEST ? OUT_OF_MEMORY : OK);
    below[depth++] = current;
    current = context;
    return OK;
}

int cuCtxPopCurrent_v2(Context **context) {
    DRIVER;
    TRY(current ? OK : INVALID_CONTEXT);
    if (context) *context = current;
    current = depth ? below[--depth] : NULL;
    return OK;
}

int cuCtxSetCurrent(Context *context) {
    DRIVER;
    if (!context && current) return cuCtxPopCurrent_v2(NULL);
    current = context;
    return OK;
}

int cuCtxGetCurrent(Context **context) {
    DRIVER;
    return context ? *context = current, OK : INVALID_VALUE;
}

int cuCtxGetDevice_v2(int *device, Context *context) {
    context = context ?: current;
    TRY(check_context(context));
    return device ? *device = context->device - devices, OK : INVALID_VALUE;
}

int cuCtxGetDevice(int *device) { return cuCtxGetDevice_v2(device, NULL); }

int cuCtxCreate_v2(Context **context, unsigned flags, int device) {
    DEVICE(device);
    TRY(!context ? INVALID_VALUE : depth == DEEPEST ? OUT_OF_MEMORY : OK);
    LOCKED;
    /* They stay listed, so that a leak checker does not report them. */
    static struct Made {
        Context context;
        struct Made *next;
    } *all;
    struct Made *made = malloc(sizeof *made);
    *made = (struct Made){{.device = &devices[device]}, all};
    all = made;
    TRY(activate(&made->context));
    return cuCtxPushCurrent_v2(*context = &made->context);
}

int cuCtxCreate_v3(Context **context, void *affinities, int count, unsigned flags, int device) {
    return cuCtxCreate_v2(context, flags, device);
}

int cuCtxCreate_v4(Context **context, void *parameters, unsigned flags, int device) {
    return cuCtxCreate_v2(context, flags, device);
}

int cuCtxDestroy_v2(Context *context) {
    TRY(check_context(context));
    TRY(context == &context->device->primary ? INVALID_CONTEXT : OK);
    LOCKED;
    deactivate(context);
    return context == current ? cuCtxPopCurrent_v2(NULL) : OK;
}

int cuDevicePrimaryCtxRetain(Context **context, int device) {
    DEVICE(device);
    TRY(context ? OK : INVALID_VALUE);
    LOCKED;
    TRY(activate(&devices[device].primary));
    *context = &devices[device].primary;
    devices[device].primary.retained++;
    return OK;
}

int cuDevicePrimaryCtxRelease_v2(int device) {
    DEVICE(device);
    LOCKED;
    Context *c = &devices[device].primary;
    TRY(c->retained ? OK : INVALID_CONTEXT);
    if (!--c->retained) deactivate(c);
    return OK;
}
ALIAS(cuDevicePrimaryCtxRelease, cuDevicePrimaryCtxRelease_v2);

int cuDevicePrimaryCtxReset_v2(int device) {
    DEVICE(device);
    LOCKED;
    deactivate(&devices[device].primary);
    return OK;
}
ALIAS(cuDevicePrimaryCtxReset, cuDevicePrimaryCtxReset_v2);

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    DEVICE(device);
    TRY(flags && active ? OK : INVALID_VALUE);
    LOCKED;
    *flags = 0;
    *active = devices[device].primary.active;
    return OK;
}
