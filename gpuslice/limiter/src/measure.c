#include "measure.h"

#include "driver.h"

#include <stdlib.h>
#include <unistd.h>

/* More than any card has room for, with each process in both of NVML's lists. */
enum { MOST_LISTED = 2048 };
/* A failure counts as no use at all, so one that passes must not be believed. */
enum { ATTEMPTS = 3 };

typedef struct {
    unsigned listed_count, named_count;
    NvmlProcess listed[MOST_LISTED];
    Pids named[MOST_PROCESSES];
} Processes;

static Handle _Atomic devices[MOST_CARDS];

void forget_nvml(void) {
    for (int card = 0; card < MOST_CARDS; card++) devices[card] = NULL;
}

#define LIST(kind, ...)                                                                                                \
    (load_function(FUNCTION_nvmlDeviceGet##kind##RunningProcesses_v3)                                                  \
         ? DRIVER(nvmlDeviceGet##kind##RunningProcesses_v3, __VA_ARGS__)                                               \
         : DRIVER(nvmlDeviceGet##kind##RunningProcesses_v2, __VA_ARGS__))

static int list_on(Handle device, Processes *all) {
    unsigned compute, graphics = MOST_LISTED / 2;
    int error = -1;
    for (int attempt = 0; error && attempt < ATTEMPTS; attempt++) {
        compute = MOST_LISTED / 2;
        error = LIST(Compute, device, &compute, all->listed);
    }
    if (!error) all->listed_count = compute + (LIST(Graphics, device, &graphics, all->listed + compute) ? 0 : graphics);
    return error;
}

static int list_processes(int card, Processes *all) {
    Handle device = devices[card];
    int error = device ? list_on(device, all) : NVML_UNINITIALIZED;
    /* Also after the program has shut NVML down once too often, which voids the handle. */
    if (error != NVML_UNINITIALIZED && error != NVML_INVALID_ARGUMENT) return error;
    error = DRIVER(nvmlInit_v2) ?: DRIVER(nvmlDeviceGetHandleByUUID, folder()->limits[card].uuid, &device);
    if (error) return error;
    devices[card] = device;
    return list_on(device, all);
}

/* The bytes of the first entry for `pid`, which is then struck from the list so that it counts once. */
static u64 take(Processes *all, unsigned pid) {
    u64 bytes = 0;
    for (NvmlProcess *process = all->listed; pid && process < all->listed + all->listed_count; process++) {
        if (process->pid != pid) continue;
        if (process->bytes != NVML_NOT_AVAILABLE) bytes = bytes ?: process->bytes;
        process->pid = 0;
    }
    return bytes;
}

/* Older drivers list every process of the card by the host's number. Newer ones list the caller's namespace. */
static void add_up(Processes *all, const Holders *holders, Measurement *result) {
    unsigned own = getpid();
    bool host_numbers = false;
    for (Pids *pids = all->named; pids < all->named + all->named_count; pids++) {
        u64 bytes = take(all, pids->host);
        result->bytes += bytes;
        /* A number that is in use here too proves nothing. */
        host_numbers |= bytes && getpgid(pids->host) < 0;
        result->awaits_name &= pids->local != own;
        result->sees_this_process |= bytes && pids->local == own;
    }
    /* Another container's process may have, on the host, a number that one of ours has here. */
    if (host_numbers) return;
    u64 own_bytes = take(all, own);
    result->bytes += own_bytes;
    result->sees_this_process |= own_bytes > 0;
    for (unsigned i = 0; i < holders->count; i++) result->bytes += take(all, holders->pids[i]);
    for (unsigned i = 0; i < all->named_count; i++) result->bytes += take(all, all->named[i].local);
}

Measurement measure(int card, Handle device, const Holders *holders) {
    Measurement result = {0};
    Processes *all = malloc(sizeof *all);
    int error = !all ? -1 : device ? list_on(device, all) : list_processes(card, all);
    if ((result.failed = error)) {
        SAY_ONCE("NVML cannot list the processes of card %s (error %d), so only a request larger than the whole share "
                 "is refused",
                 folder()->limits[card].uuid, error);
    } else {
        long length = read_file("pids", all->named, sizeof all->named);
        all->named_count = length < 0 ? 0 : length / sizeof(Pids);
        result.awaits_name = length >= 0;
        add_up(all, holders, &result);
    }
    free(all);
    return result;
}
