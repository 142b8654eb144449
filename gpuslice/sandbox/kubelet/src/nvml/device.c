/* The library itself, and each card's identity and place in the machine. */
#include "nvml.h"

enum { P2P_NVLINK = 2 };

typedef struct {
    char short_id[16];
    unsigned domain, bus, device, product, subsystem;
    char id[32];
} Pci;

static _Atomic int users;

int nvmlDeviceGetMigDeviceHandleByIndex(Handle h, unsigned index, Handle *instance);

int open_driver(State *s) {
    load(s);
    return users ? s->init_error : UNINITIALIZED;
}

int open_device(State *s, Handle handle, Instance **instance) {
    unsigned index = index_of(handle);
    for (;; usleep(POLL_MS * 1000)) {
        TRY(open_driver(s));
        if (index >= s->cards) return INVALID_ARGUMENT;
        if (!s->card[index].hangs) break;
    }
    TRY(s->card[index].error);
    if (instance) *instance = NULL;
    if (handle == handle_of(index)) return OK;
    for (Instance *i = s->instance; instance && i < s->instance + s->instances; i++)
        if (instance_handle(i) == handle) return *instance = i, OK;
    return INVALID_ARGUMENT;
}

static int copy(char *to, unsigned size, const char *from) {
    return (unsigned)snprintf(to, size, "%s", from) < size ? OK : INSUFFICIENT_SIZE;
}

/* The library */

int nvmlInit_v2(void) {
    State s;
    load(&s);
    TRY(s.init_error);
    users++;
    return OK;
}
int nvmlInitWithFlags(unsigned flags) { return nvmlInit_v2(); }
int nvmlShutdown(void) {
    if (!users) return UNINITIALIZED;
    users--;
    return OK;
}
const char *nvmlErrorString(int error) { return error == NOT_SUPPORTED ? "Not Supported" : "Stand-in NVML error"; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) {
    DRIVER;
    snprintf(text, size, "%d.0", s.driver);
    return OK;
}
int nvmlSystemGetCudaDriverVersion_v2(int *version) {
    DRIVER;
    *version = cuda_version(s.driver);
    return OK;
}
int nvmlDeviceGetCount_v2(unsigned *count) {
    DRIVER;
    *count = s.cards;
    return OK;
}

/* Identity */

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Handle *h) {
    CARD(handle_of(index));
    *h = handle_of(at);
    return OK;
}
int nvmlDeviceGetHandleByUUID(const char *uuid, Handle *h) {
    DRIVER;
    for (unsigned i = 0; i < s.cards; i++)
        if (!strcmp(s.card[i].uuid, uuid)) return nvmlDeviceGetHandleByIndex_v2(i, h);
    for (Instance *i = s.instance; i < s.instance + s.instances; i++)
        if (!strcmp(i->uuid, uuid)) return nvmlDeviceGetMigDeviceHandleByIndex(handle_of(i->card), i->index, h);
    return NOT_FOUND;
}
int nvmlDeviceGetUUID(Handle h, char *text, unsigned size) {
    DEVICE(h);
    return copy(text, size, mig ? mig->uuid : c->uuid);
}
int nvmlDeviceGetName(Handle h, char *text, unsigned size) {
    DEVICE(h);
    char name[160];
    if (mig)
        snprintf(name, sizeof name, "%s MIG %ug.%llugb", c->model, mig->slices, round_up(mig->total, 1024 * MIB) >> 30);
    return copy(text, size, mig ? name : c->model);
}
int nvmlDeviceGetIndex(Handle h, unsigned *index) {
    CARD(h);
    *index = at;
    return OK;
}
int nvmlDeviceGetMinorNumber(Handle h, unsigned *minor) {
    CARD(h);
    *minor = c->minor;
    return OK;
}
int nvmlDeviceGetCudaComputeCapability(Handle h, int *major, int *minor) {
    CARD(h);
    *major = 8;
    *minor = 0;
    return OK;
}
int nvmlDeviceGetComputeMode(Handle h, int *mode) {
    CARD(h);
    *mode = c->compute_mode;
    return OK;
}

/* Topology */

int nvmlDeviceGetPciInfo_v3(Handle h, Pci *pci) {
    CARD(h);
    *pci = (Pci){.bus = 0x80 + at, .product = 0x10de};
    snprintf(pci->short_id, sizeof pci->short_id, "0000:%02X:00.0", pci->bus & 0xff);
    snprintf(pci->id, sizeof pci->id, "00000000:%02X:00.0", pci->bus & 0xff);
    return OK;
}
int nvmlDeviceGetMemoryAffinity(Handle h, unsigned words, unsigned long *nodes, unsigned scope) {
    CARD(h);
    if (c->numa < 0) return NOT_SUPPORTED;
    for (unsigned i = 0; i < words; i++) nodes[i] = i == (unsigned)c->numa / 64 ? 1UL << c->numa % 64 : 0;
    return OK;
}
int nvmlDeviceGetP2PStatus(Handle h, Handle peer, int capability, int *status) {
    CARD(h);
    TRY(open_device(&s, peer, NULL));
    bool joined = c->nvlink_group >= 0 && c->nvlink_group == s.card[index_of(peer)].nvlink_group;
    *status = capability != P2P_NVLINK || joined ? 0 : 5;
    return OK;
}
int nvmlDeviceGetTopologyCommonAncestor(Handle h, Handle peer, int *level) {
    CARD(h);
    *level = 50;
    return OK;
}

/* For other systems' plugins, whose bindings crash on a missing symbol. */

ALIAS(nvmlInit, nvmlInit_v2);
ALIAS(nvmlSystemGetCudaDriverVersion, nvmlSystemGetCudaDriverVersion_v2);
ALIAS(nvmlDeviceGetCount, nvmlDeviceGetCount_v2);
ALIAS(nvmlDeviceGetHandleByIndex, nvmlDeviceGetHandleByIndex_v2);

#define UNSUPPORTED(name)                                                                                              \
    int name(void) { return NOT_SUPPORTED; }
UNSUPPORTED(nvmlDeviceGetBAR1MemoryInfo)
UNSUPPORTED(nvmlDeviceGetGpuFabricInfo)
UNSUPPORTED(nvmlDeviceGetMaxClockInfo)
UNSUPPORTED(nvmlDeviceGetMaxPcieLinkGeneration)
UNSUPPORTED(nvmlDeviceGetMaxPcieLinkWidth)
UNSUPPORTED(nvmlDeviceGetNvLinkRemotePciInfo_v2)
UNSUPPORTED(nvmlDeviceGetNvLinkState)
UNSUPPORTED(nvmlDeviceGetPowerManagementLimit)
UNSUPPORTED(nvmlDeviceGetRetiredPagesPendingStatus)
