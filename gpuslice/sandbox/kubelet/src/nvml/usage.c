/* What processes use: memory and time. */
#include "nvml.h"

/* Asked how much room its samples need, the real library names the size of its buffer. */
enum { SAMPLE_BUFFER = 100 };

typedef struct {
    u64 total, free, used;
} Memory;

typedef struct {
    unsigned version;
    u64 total, reserved, free, used;
} MemoryV2;

typedef struct {
    unsigned pid;
    u64 bytes;
    unsigned gpu_instance, compute_instance;
} Process;

typedef struct {
    unsigned pid;
    u64 time_us;
    unsigned sm, memory, encoder, decoder;
} Sample;

typedef struct {
    unsigned gpu, memory;
} Rates;

/* A card in MIG mode tells of all its instances, so only a monitor may ask. */
#define READABLE(handle)                                                                                               \
    DEVICE(handle);                                                                                                    \
    TRY(c->mig > 0 && !mig && !s.may_monitor ? NO_PERMISSION : OK)

/* Returns the process ID under which the caller sees a client, or 0. */
static unsigned listed_pid(const Client *client) {
    int pid = pid_of(client);
    return pid < 0 ? 0 : ledger->host_pids ? client->host_pid : (unsigned)pid;
}

static int read_memory(Handle h, MemoryV2 *memory) {
    READABLE(h);
    TRY(c->memory_error);
    u64 total = mig ? mig->total : c->total, reserved = mig ? 0 : c->reserved;
    u64 available = left_of(total, reserved + declared_bytes(&s, at, mig));
    if (open_ledger()) {
        lock_ledger();
        available = left_of(available, used_bytes(device_key(c, mig), 0));
        if (memory->version) show_own_limit(device_key(c, mig), &total, &available);
        unlock_ledger();
    }
    *memory = (MemoryV2){memory->version, total, reserved, available, left_of(total, reserved + available)};
    return OK;
}

int nvmlDeviceGetMemoryInfo(Handle h, Memory *memory) {
    MemoryV2 m = {0};
    TRY(read_memory(h, &m));
    TRY(memory ? OK : INVALID_ARGUMENT);
    *memory = (Memory){m.total, m.free, m.total - m.free};
    return OK;
}

static Process process_on(const State *s, unsigned card, unsigned pid, u64 bytes, u64 device, unsigned gpu_instance) {
    for (const Instance *i = s->instance; i < s->instance + s->instances; i++)
        if (i->card == card && (key_of(i->uuid) == device || i->gpu_instance == gpu_instance))
            return (Process){pid, bytes, i->gpu_instance, i->compute_instance};
    return (Process){pid, bytes, NO_INSTANCE, NO_INSTANCE};
}

int nvmlDeviceGetComputeRunningProcesses_v2(Handle h, unsigned *count, Process *processes) {
    READABLE(h);
    TRY(count && (processes || !*count) ? OK : INVALID_ARGUMENT);
    unsigned room = *count, pid;
    u64 key = device_key(c, mig);
    *count = 0;
    for (Declared *p = s.process; p < s.process + s.processes; p++)
        if (p->pid && p->card == at && (!mig || p->gpu_instance == mig->gpu_instance) && ++*count <= room)
            processes[*count - 1] = process_on(&s, at, p->pid, p->bytes, 0, p->gpu_instance);
    if (open_ledger()) {
        lock_ledger();
        EACH_CLIENT(p) {
            if ((p->device == key || p->card == key) && p->bytes && (pid = listed_pid(p)) && ++*count <= room)
                processes[*count - 1] = process_on(&s, at, pid, p->bytes, p->device, NO_INSTANCE);
        }
        unlock_ledger();
    }
    return *count > room ? INSUFFICIENT_SIZE : OK;
}

int nvmlDeviceGetGraphicsRunningProcesses_v2(Handle h, unsigned *count, Process *processes) {
    READABLE(h);
    return count ? *count = 0, OK : INVALID_ARGUMENT;
}

/* A library that was built as an older driver lacks these. One that only became older since says that it does. */
#if DRIVER_VERSION >= 510
static int since_510(void) {
    DRIVER;
    return s.driver < 510 ? FUNCTION_NOT_FOUND : OK;
}

int nvmlDeviceGetMemoryInfo_v2(Handle h, MemoryV2 *memory) {
    TRY(since_510());
    TRY(!memory ? INVALID_ARGUMENT : memory->version != (2 << 24 | sizeof *memory) ? VERSION_MISMATCH : OK);
    return read_memory(h, memory);
}
int nvmlDeviceGetComputeRunningProcesses_v3(Handle h, unsigned *count, Process *processes) {
    return since_510() ?: nvmlDeviceGetComputeRunningProcesses_v2(h, count, processes);
}
int nvmlDeviceGetGraphicsRunningProcesses_v3(Handle h, unsigned *count, Process *processes) {
    return since_510() ?: nvmlDeviceGetGraphicsRunningProcesses_v2(h, count, processes);
}
#endif

static u64 busy_ns(const Client *client, u64 first, u64 end) {
    u64 busy = 0;
    for (int i = 0; i < SAMPLES; i++)
        if (client->sample[i].number >= first && client->sample[i].number < end) busy += client->sample[i].busy;
    return busy;
}

/* The end of the last period before `end` in which it ran. There must be one. */
static u64 last_ran(const Client *client, u64 end) {
    while (!busy_ns(client, end - 1, end)) end--;
    return end;
}

/* The card's use by anyone, also by processes that the caller cannot see, in the last period that ended. */
int nvmlDeviceGetUtilizationRates(Handle h, Rates *rates) {
    DEVICE(h);
    TRY(!rates ? INVALID_ARGUMENT : c->mig > 0 ? NOT_SUPPORTED : OK);
    u64 key = key_of(c->uuid), end = now_ns() / SAMPLE_NS, percent = 0;
    if (open_ledger()) {
        lock_ledger();
        take_turns(key);
        EACH_CLIENT(p) percent += p->device == key ? busy_ns(p, end - 1, end) * 100 / SAMPLE_NS : 0;
        unlock_ledger();
    }
    for (Work *w = s.work; w < s.work + s.works; w++) percent += w->card == at ? w->percent : 0;
    *rates = (Rates){MIN(percent, 100), 0};
    return OK;
}

/* One sample for each process that ran: its mean, in whole percent, over the periods that ended after `since_us`.
 * Its time is that of the last one in which it ran. A period is told of only when the next one is over too. */
int nvmlDeviceGetProcessUtilization(Handle h, Sample *samples, unsigned *count, u64 since_us) {
    DEVICE(h);
    TRY(!count ? INVALID_ARGUMENT : c->mig > 0 ? NOT_SUPPORTED : c->samples_error ?: !open_ledger() ? NOT_FOUND : OK);
    u64 key = key_of(c->uuid), end = now_ns() / SAMPLE_NS - 1, boot_us = ledger->boot_time_ns / 1000;
    u64 first = MAX(left_of(since_us, boot_us) / (SAMPLE_NS / 1000), left_of(end + 2, SAMPLES));
    unsigned room = samples ? *count : 0, found = 0, pid;
    lock_ledger();
    take_turns(key);
    EACH_CLIENT(p) {
        u64 busy = p->device == key ? busy_ns(p, first, end) : 0;
        if (!busy || !(pid = listed_pid(p)) || ++found > room) continue;
        u64 time_us = boot_us + last_ran(p, end) * (SAMPLE_NS / 1000);
        samples[found - 1] = (Sample){pid, time_us, busy * 100 / ((end - first) * SAMPLE_NS)};
    }
    unlock_ledger();
    for (Work *w = s.work; w < s.work + s.works && first < end; w++)
        if (w->card == at && w->pid && ++found <= room)
            samples[found - 1] = (Sample){w->pid, boot_us + end * (SAMPLE_NS / 1000), w->percent, 0, !w->percent};
    *count = found > room ? MAX(found, SAMPLE_BUFFER) : found;
    return !found ? NOT_FOUND : found > room ? INSUFFICIENT_SIZE : OK;
}
