/* Starts the driver, lists the devices, and charges their memory to this process. */
#include "cuda.h"

bool initialized;
Device devices[MOST_CARDS];
unsigned device_count;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static bool forked;
static State s;
static u64 generation;

int lock(void) { return pthread_mutex_lock(&mutex); }
void unlock(int *unused) { pthread_mutex_unlock(&mutex); }

void pause_ns(u64 duration) {
    unlock(NULL);
    sleep_ns(duration);
    lock();
}

static void after_fork(void) {
    mutex = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    initialized = false;
    forked = true;
}

static void measure(Device *d, unsigned card, const Instance *instance) {
    d->total = instance ? instance->total : left_of(s.card[card].total, s.card[card].reserved);
    d->capacity = left_of(d->total, declared_bytes(&s, card, instance));
    d->error = s.card[card].error;
}

static void refresh(void) {
    if (generation == ledger->generation) return;
    generation = ledger->generation;
    load(&s);
    for (Device *d = devices; d < devices + device_count; d++) {
        for (unsigned i = 0; i < s.cards; i++)
            if (!strcmp(d->uuid, s.card[i].uuid)) measure(d, i, NULL);
        for (Instance *i = s.instance; i < s.instance + s.instances; i++)
            if (!strcmp(d->uuid, i->uuid)) measure(d, i->card, i);
    }
}

/* A process gets one MIG instance at most, and then no other device. */
static void add_device(unsigned card, const Instance *instance) {
    if (device_count && strcmp(devices->uuid, devices->card_uuid)) return;
    for (Instance *i = s.instance; !instance && i < s.instance + s.instances; i++)
        if (i->card == card && i->usable) instance = i;
    if (s.card[card].mig > 0 && !instance) return;
    if (instance) device_count = 0;
    Device *d = &devices[device_count++];
    strcpy(d->card_uuid, s.card[card].uuid);
    strcpy(d->uuid, instance ? instance->uuid : d->card_uuid);
    d->primary.device = d;
    measure(d, card, instance);
}

/* Adds the device of an index, or of the start of a UUID. */
static bool add_named(const char *name) {
    char *end;
    unsigned long card = strtoul(name, &end, 10);
    for (Instance *i = s.instance; *end && i < s.instance + s.instances; i++)
        if (i->usable && !strncmp(i->uuid, name, strlen(name))) return add_device(i->card, i), true;
    if (*end)
        for (card = 0; card < s.cards && strncmp(s.card[card].uuid, name, strlen(name));) card++;
    if (card >= s.cards) return false;
    for (unsigned i = 0; i < device_count; i++)
        if (!strcmp(devices[i].card_uuid, s.card[card].uuid)) return false;
    return add_device(card, NULL), true;
}

/* CUDA_VISIBLE_DEVICES counts up to its first entry that names nothing. */
static void list_devices(void) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    char *names = strdup(visible ?: ""), *rest = names, *name;
    device_count = 0;
    for (unsigned i = 0; !visible && i < s.cards; i++) add_device(i, NULL);
    while ((name = strsep(&rest, ",")) && *name && add_named(name)) continue;
    free(names);
}

int cuInit(unsigned flags) {
    LOCKED;
    TRY(flags ? INVALID_VALUE : forked ? NOT_INITIALIZED : OK);
    if (initialized) return OK;
    load(&s);
    list_devices();
    TRY(s.init_error || !device_count ? NO_DEVICE : OK);
    TRY((s.installed && !may_open("/dev/nvidia-uvm")) || !open_ledger() ? UNKNOWN : OK);
    pthread_atfork(NULL, NULL, after_fork);
    initialized = true;
    return OK;
}

int take(Device *d, u64 bytes) {
    refresh();
    TRY(d->error ? UNKNOWN : OK);
    lock_ledger();
    if (!d->client) d->client = new_client(key_of(d->card_uuid), key_of(d->uuid));
    bool granted = d->client && charge(d->client, bytes, d->capacity);
    unlock_ledger();
    return granted ? OK : OUT_OF_MEMORY;
}

void give_back(Device *d, u64 bytes) {
    lock_ledger();
    d->client->bytes -= bytes;
    unlock_ledger();
}

int locate(Location location, Device **device) {
    *device = NULL;
    if (location.type != ON_DEVICE)
        return location.type >= ON_HOST && location.type <= ON_THIS_NUMA_NODE ? OK : INVALID_VALUE;
    DEVICE(location.id);
    *device = &devices[location.id];
    return OK;
}

int cuMemGetInfo_v2(size_t *free_bytes, size_t *total_bytes) {
    CONTEXT;
    LOCKED;
    refresh();
    Device *d = current->device;
    lock_ledger();
    u64 total = d->total, used = used_bytes(d->client->device, 0), available = left_of(d->capacity, used);
    show_own_limit(d->client->device, &total, &available);
    unlock_ledger();
    if (free_bytes) *free_bytes = available;
    if (total_bytes) *total_bytes = total;
    return OK;
}

int cuDriverGetVersion(int *version) { return version ? *version = cuda_version(DRIVER_VERSION), OK : INVALID_VALUE; }

int cuDeviceGetCount(int *count) {
    DRIVER;
    return count ? *count = device_count, OK : INVALID_VALUE;
}

int cuDeviceGet(int *device, int ordinal) {
    DEVICE(ordinal);
    return device ? *device = ordinal, OK : INVALID_VALUE;
}

int cuDeviceTotalMem_v2(size_t *bytes, int device) {
    DEVICE(device);
    return bytes ? *bytes = devices[device].total, OK : INVALID_VALUE;
}

static int parse_uuid(unsigned char *bytes, const char *uuid) {
    const char *text = uuid + strlen("GPU-");
    for (int i = 0; bytes && i < 16; i++, text += 2) {
        text += *text == '-';
        if (sscanf(text, "%2hhx", &bytes[i]) != 1) return UNKNOWN;
    }
    return bytes ? OK : INVALID_VALUE;
}

int cuDeviceGetUuid(unsigned char *bytes, int device) {
    DEVICE(device);
    return parse_uuid(bytes, devices[device].card_uuid);
}

int cuDeviceGetUuid_v2(unsigned char *bytes, int device) {
    DEVICE(device);
    return parse_uuid(bytes, devices[device].uuid);
}

int cuGetErrorName(int error, const char **name) {
#define NAMED(text, code) error == code ? "CUDA_ERROR_" #text:
    *name = ERRORS(NAMED) error == OK ? "CUDA_SUCCESS" : NULL;
    return *name ? OK : INVALID_VALUE;
}
ALIAS(cuGetErrorString, cuGetErrorName);
