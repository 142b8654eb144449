/* Keeps this process's allocations, of every kind, by address. Nothing is backed until it is touched. */
#include "cuda.h"
#include <search.h>
#include <sys/mman.h>

enum { ALIGNMENT = 512 };

static void *tree;
static Allocation *all;

/* Ranges that overlap are equal. */
static int compare(const void *left, const void *right) {
    const Allocation *a = left, *b = right;
    return a->address + a->size <= b->address ? -1 : a->address >= b->address + b->size;
}

Allocation *find_allocation(const void *address) {
    Allocation **found = tfind(&(Allocation){.address = (char *)address, .size = 1}, &tree, compare);
    return found ? *found : NULL;
}

static int map(Allocation *a) {
    if (a->charged) TRY(take(a->device, a->charged));
    a->address = mmap(NULL, a->size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (a->address != MAP_FAILED) return OK;
    if (a->charged) give_back(a->device, a->charged);
    return OUT_OF_MEMORY;
}

static void unmap(Allocation *a) {
    munmap(a->address, a->size);
    if (a->charged) give_back(a->device, a->charged);
}

static int cut_from_block(Allocation *a) {
    Allocation *block = a->context->block;
    if (!block || block->cut + a->size > PAGE) {
        Allocation fresh = {.kind = BLOCK, .size = PAGE, .charged = PAGE, .device = a->device};
        TRY(map(&fresh));
        block = a->context->block = memcpy(malloc(sizeof fresh), &fresh, sizeof fresh);
    }
    a->block = block;
    a->address = block->address + block->cut;
    block->cut += round_up(a->size, ALIGNMENT);
    block->parts++;
    return OK;
}

/* Memory with a device is charged to it, in whole pages. */
int allocate(Allocation a, Allocation **made) {
    TRY(!a.size ? INVALID_VALUE : a.size >= TOO_MUCH ? OUT_OF_MEMORY : OK);
    bool small = a.device && a.context && a.size <= PAGE / 2;
    if (a.device && !small) a.charged = round_up(a.size, PAGE);
    TRY(small ? cut_from_block(&a) : map(&a));
    a.next = all;
    a.link = &all;
    all = *made = memcpy(malloc(sizeof a), &a, sizeof a);
    if (a.next) a.next->link = &all->next;
    tsearch(all, &tree, compare);
    if ((a.device || a.kind == MANAGED) && ledger->allocation_ns) pause_ns(ledger->allocation_ns);
    return OK;
}

void release(Allocation *a) {
    tdelete(a, &tree, compare);
    if ((*a->link = a->next)) a->next->link = a->link;
    if (!a->block) {
        unmap(a);
    } else if (!--a->block->parts) {
        if (a->context->block == a->block) a->context->block = NULL;
        unmap(a->block);
        free(a->block);
    }
    free(a);
}

int release_handle(void *handle, Kind kind) {
    DRIVER;
    LOCKED;
    Allocation *a = find_allocation(handle);
    TRY(a && a->address == handle && a->kind == kind ? OK : kind == PHYSICAL ? INVALID_VALUE : INVALID_HANDLE);
    release(a);
    return OK;
}

void release_all(Context *context) {
    for (Allocation *a = all, *next; a; a = next) {
        next = a->next;
        if (a->context == context) release(a);
    }
}
