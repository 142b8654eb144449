/* Hooks the allocators whose size is known beforehand: each is admitted first. */
#include "account.h"
#include "driver.h"
#include "system.h"

/* The driver hands out blocks of this size, and packs smaller allocations into them. */
#define BLOCK (2 * MIB)
#define ALIGNMENT 512

/* The most that an allocation takes of the card. */
static u64 rounded(u64 bytes) {
    if (bytes > BLOCK / 2) return round_up(bytes, BLOCK);
    u64 part = ALIGNMENT;
    while (part < bytes) part *= 2;
    return part;
}

int cuMemAlloc_v2(u64 *pointer, size_t size) {
    int card = current_card();
    u64 bytes = rounded(size);
    if (!admit(card, bytes, __func__)) return CUDA_OUT_OF_MEMORY;
    return settle(card, bytes, DRIVER(cuMemAlloc_v2, pointer, size));
}

int cuMemAllocPitch_v2(u64 *pointer, size_t *pitch, size_t width, size_t height, unsigned element_size) {
    int card = current_card();
    u64 bytes;
    bytes = rounded(__builtin_mul_overflow(round_up(width, ALIGNMENT), height, &bytes) ? ~0ULL : bytes);
    if (!admit(card, bytes, __func__)) return CUDA_OUT_OF_MEMORY;
    return settle(card, bytes, DRIVER(cuMemAllocPitch_v2, pointer, pitch, width, height, element_size));
}

int cuMemCreate(u64 *handle, size_t bytes, const Placement *placement, u64 flags) {
    int card = card_of_placement(placement);
    if (!admit(card, bytes, __func__)) return CUDA_OUT_OF_MEMORY;
    return settle(card, bytes, DRIVER(cuMemCreate, handle, bytes, placement, flags));
}
