/* MIG instances. */
#include "nvml.h"

enum { MOST_PER_CARD = 7, SMS_PER_SLICE = 14 };

typedef struct {
    unsigned multiprocessors, copy_engines, decoders, encoders, jpeg, ofa, gpu_slices, compute_slices;
    u64 memory_mib;
} Attributes;

#define INSTANCE(handle, otherwise)                                                                                    \
    DEVICE(handle);                                                                                                    \
    TRY(mig ? OK : otherwise)

int nvmlDeviceGetMigMode(Handle h, unsigned *current, unsigned *pending) {
    CARD(h);
    if (c->mig < 0) return NOT_SUPPORTED;
    *current = *pending = c->mig;
    return OK;
}
int nvmlDeviceGetMaxMigDeviceCount(Handle h, unsigned *count) {
    CARD(h);
    *count = c->mig < 0 ? 0 : MOST_PER_CARD;
    return OK;
}
int nvmlDeviceGetMigDeviceHandleByIndex(Handle h, unsigned index, Handle *instance) {
    CARD(h);
    TRY(c->mig < 0 ? NOT_SUPPORTED : index >= MOST_PER_CARD ? INVALID_ARGUMENT : OK);
    for (Instance *i = s.instance; i < s.instance + s.instances; i++)
        if (i->card == at && i->index == index) return *instance = instance_handle(i), OK;
    return NOT_FOUND;
}
int nvmlDeviceIsMigDeviceHandle(Handle h, unsigned *is_mig) {
    DEVICE(h);
    *is_mig = mig != NULL;
    return OK;
}
int nvmlDeviceGetDeviceHandleFromMigDeviceHandle(Handle h, Handle *card) {
    INSTANCE(h, INVALID_ARGUMENT);
    *card = handle_of(at);
    return OK;
}
int nvmlDeviceGetGpuInstanceId(Handle h, unsigned *id) {
    INSTANCE(h, NOT_SUPPORTED);
    *id = mig->gpu_instance;
    return OK;
}
int nvmlDeviceGetComputeInstanceId(Handle h, unsigned *id) {
    INSTANCE(h, NOT_SUPPORTED);
    *id = mig->compute_instance;
    return OK;
}
int nvmlDeviceGetAttributes_v2(Handle h, Attributes *attributes) {
    INSTANCE(h, NOT_SUPPORTED);
    *attributes = (Attributes){.multiprocessors = mig->slices * SMS_PER_SLICE,
                               .copy_engines = mig->slices,
                               .gpu_slices = mig->slices,
                               .compute_slices = mig->slices,
                               .memory_mib = mig->total / MIB};
    return OK;
}
