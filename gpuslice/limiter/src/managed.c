#include "managed.h"

#include "account.h"
#include "driver.h"
#include "system.h"
#include "table.h"

static Table pointers;

void forget_managed(void) { pointers = (Table){0}; }

bool is_managed(u64 pointer) {
    unsigned managed = 0;
    return !DRIVER(cuPointerGetAttribute, &managed, POINTER_IS_MANAGED, pointer) && managed;
}

void hold_managed(int card, u64 pointer, u64 bytes) {
    Entry dead;
    if (table_take(&pointers, pointer, &dead)) count_managed(dead.card, -dead.bytes);
    if (card >= 0 && table_add(&pointers, (Entry){pointer, card, bytes})) count_managed(card, bytes);
}

static void drop_if_dead(Entry *entry) {
    if (!entry->bytes || is_managed(entry->address)) return;
    count_managed(entry->card, -entry->bytes);
    entry->bytes = 0;
}

void drop_dead_managed(void) { table_visit(&pointers, drop_if_dead); }

int cuMemAllocManaged(u64 *pointer, size_t bytes, unsigned flags) {
    int card = current_card();
    if (!admit(card, bytes, __func__)) return CUDA_OUT_OF_MEMORY;
    int error = DRIVER(cuMemAllocManaged, pointer, bytes, flags);
    if (!error) hold_managed(card, *pointer, bytes);
    return settle(card, bytes, error);
}

/* The entry leaves the table first, because another thread may get the address as soon as it is free. */
#define FREE(name, ...)                                                                                                \
    Entry entry;                                                                                                       \
    if (!table_take(&pointers, pointer, &entry)) return DRIVER(name, __VA_ARGS__);                                     \
    return freed(entry, DRIVER(name, __VA_ARGS__))

static int freed(Entry entry, int error) {
    if (!error || !table_add(&pointers, entry)) count_managed(entry.card, -entry.bytes);
    return error;
}

int cuMemFree_v2(u64 pointer) { FREE(cuMemFree_v2, pointer); }

int cuMemFreeAsync(u64 pointer, Handle stream) { FREE(cuMemFreeAsync, pointer, stream); }

int cuMemFreeAsync_ptsz(u64 pointer, Handle stream) { FREE(cuMemFreeAsync_ptsz, pointer, stream); }
