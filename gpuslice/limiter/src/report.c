/* Reports the share as the card's size, so that a program which sizes itself from the card fits. */
#include "account.h"
#include "driver.h"
#include "folder.h"

static void shrink(int card, Handle device, u64 *total, u64 *free, u64 *used) {
    *total = smaller(*total, folder()->limits[card].share);
    *used = smaller(used_bytes(card, device), *total);
    /* The card may have less left than the share has, if a neighbour is not held to its own. */
    *free = smaller(*free, *total - *used);
}

int cuMemGetInfo_v2(size_t *free, size_t *total) {
    int error = DRIVER(cuMemGetInfo_v2, free, total), card = error ? UNKNOWN : current_card();
    if (card < 0) return error;
    /* Either pointer may be NULL. */
    NvmlMemory memory = {total ? *total : ~0ULL, free ? *free : 0, 0};
    join(card);
    shrink(card, NULL, &memory.total, &memory.free, &memory.used);
    if (total) *total = memory.total;
    if (free) *free = memory.free;
    return error;
}

int cuDeviceTotalMem_v2(size_t *total, int device) {
    int error = DRIVER(cuDeviceTotalMem_v2, total, device), card = error ? UNKNOWN : card_of_device(device);
    if (card >= 0) *total = smaller(*total, folder()->limits[card].share);
    return error;
}

static int card_of_nvml_device(Handle device) {
    char uuid[96];
    return DRIVER(nvmlDeviceGetUUID, device, uuid, sizeof uuid) ? UNKNOWN : card_of_uuid(uuid);
}

int nvmlDeviceGetMemoryInfo(Handle device, NvmlMemory *memory) {
    int error = DRIVER(nvmlDeviceGetMemoryInfo, device, memory), card = error ? UNKNOWN : card_of_nvml_device(device);
    if (card >= 0) shrink(card, device, &memory->total, &memory->free, &memory->used);
    return error;
}

int nvmlDeviceGetMemoryInfo_v2(Handle device, NvmlMemoryV2 *memory) {
    int error = DRIVER(nvmlDeviceGetMemoryInfo_v2, device, memory);
    int card = error ? UNKNOWN : card_of_nvml_device(device);
    if (card < 0) return error;
    shrink(card, device, &memory->total, &memory->free, &memory->used);
    memory->reserved = 0;
    return error;
}
