/* Hooks arrays and contexts, whose size only the driver knows: each is made, measured, and undone if it does not fit.
 */
#include "account.h"
#include "driver.h"
#include "managed.h"

static int undone(Handle *made, int ignored __attribute__((unused))) {
    *made = NULL;
    return CUDA_OUT_OF_MEMORY;
}

int cuArrayCreate_v2(Handle *array, const void *shape) {
    int error = DRIVER(cuArrayCreate_v2, array, shape);
    return error || still_fits(current_card(), __func__) ? error : undone(array, DRIVER(cuArrayDestroy, *array));
}

int cuArray3DCreate_v2(Handle *array, const void *shape) {
    int error = DRIVER(cuArray3DCreate_v2, array, shape);
    return error || still_fits(current_card(), __func__) ? error : undone(array, DRIVER(cuArrayDestroy, *array));
}

int cuMipmappedArrayCreate(Handle *array, const void *shape, unsigned levels) {
    int error = DRIVER(cuMipmappedArrayCreate, array, shape, levels);
    if (error || still_fits(current_card(), __func__)) return error;
    return undone(array, DRIVER(cuMipmappedArrayDestroy, *array));
}

static bool context_fits(int device, const char *call) {
    /* This context may replace one that was reset. */
    drop_dead_managed();
    return still_fits(card_of_device(device), call);
}

static int created(int error, Handle *context, int device) {
    return error || context_fits(device, "cuCtxCreate") ? error : undone(context, DRIVER(cuCtxDestroy_v2, *context));
}

int cuCtxCreate_v2(Handle *context, unsigned flags, int device) {
    return created(DRIVER(cuCtxCreate_v2, context, flags, device), context, device);
}

int cuCtxCreate_v3(Handle *context, void *affinities, int count, unsigned flags, int device) {
    return created(DRIVER(cuCtxCreate_v3, context, affinities, count, flags, device), context, device);
}

int cuCtxCreate_v4(Handle *context, void *options, unsigned flags, int device) {
    return created(DRIVER(cuCtxCreate_v4, context, options, flags, device), context, device);
}

int cuDevicePrimaryCtxRetain(Handle *context, int device) {
    unsigned flags;
    int active = 0;
    /* Retaining a context that exists takes no memory, so it is never refused. */
    DRIVER(cuDevicePrimaryCtxGetState, device, &flags, &active);
    int error = DRIVER(cuDevicePrimaryCtxRetain, context, device);
    if (error || active || context_fits(device, __func__)) return error;
    return undone(context, DRIVER(cuDevicePrimaryCtxRelease_v2, device));
}
