/* Linear, managed and physical memory, arrays and modules. */
#include "cuda.h"

enum { PITCH = 512, IS_MANAGED = 8, LAYERED_OR_CUBE = 0x05, SPARSE_OR_DEFERRED = 0xc0 };

#define MODULE_BYTES (4 * MIB)

typedef struct {
    int type, handle_types;
    Location location;
} Properties;

typedef struct {
    size_t width, height;
    unsigned format, channels;
} Shape2D;

typedef struct {
    size_t width, height, depth;
    unsigned format, channels, flags;
} Shape3D;

static int allocate_in_context(void **address, u64 size, Kind kind, bool on_device) {
    CONTEXT;
    TRY(address ? OK : INVALID_VALUE);
    LOCKED;
    TRY(forbid_in_capture());
    Allocation *a, wanted = {.kind = kind, .size = size, .context = current};
    wanted.device = on_device ? current->device : NULL;
    TRY(allocate(wanted, &a));
    *address = a->address;
    return OK;
}

static u64 times(u64 a, u64 b) { return b && a > TOO_MUCH / b ? TOO_MUCH : a * b; }

int cuMemAlloc_v2(void **address, size_t size) { return allocate_in_context(address, size, LINEAR, true); }

int cuMemAllocPitch_v2(void **address, size_t *pitch, size_t width, size_t height, unsigned element) {
    CONTEXT;
    TRY(pitch && (element == 4 || element == 8 || element == 16) ? OK : INVALID_VALUE);
    *pitch = round_up(MIN(width, TOO_MUCH), PITCH);
    return allocate_in_context(address, times(*pitch, height), LINEAR, true);
}

/* Its pages escape the driver's accounts, and may outgrow the card. */
int cuMemAllocManaged(void **address, size_t size, unsigned flags) {
    CONTEXT;
    return flags == 1 || flags == 2 ? allocate_in_context(address, size, MANAGED, false) : INVALID_VALUE;
}

/* Like the real one, this first waits for the kernels that may use the memory. */
int cuMemFree_v2(void *address) {
    DRIVER;
    if (!address) return OK;
    LOCKED;
    TRY(forbid_in_capture());
    Allocation *a = find_allocation(address);
    if (a && a->context && a->context->device->launches) {
        wait_for(a->context->device, a->context->device->client->submitted);
        a = find_allocation(address);
    }
    TRY(a && a->address == address && a->kind <= GRAPH && (!a->pool || a->taken) ? OK : INVALID_VALUE);
    if (a->pool) return_to_pool(a, NULL);
    if (a->kind != GRAPH) release(a);
    return OK;
}

int cuMemCreate(void **handle, size_t size, const Properties *properties, u64 flags) {
    DRIVER;
    TRY(handle && properties && properties->type == PINNED_TYPE && size % PAGE == 0 && !flags ? OK : INVALID_VALUE);
    LOCKED;
    Allocation *a, wanted = {.kind = PHYSICAL, .size = size};
    TRY(locate(properties->location, &wanted.device));
    TRY(allocate(wanted, &a));
    *handle = a->address;
    return OK;
}

int cuMemRelease(void *handle) { return release_handle(handle, PHYSICAL); }

int cuMemGetAllocationGranularity(size_t *granularity, const Properties *properties, int option) {
    DRIVER;
    return granularity && properties ? *granularity = PAGE, OK : INVALID_VALUE;
}

int cuPointerGetAttribute(void *value, int attribute, void *address) {
    DRIVER;
    LOCKED;
    Allocation *a = find_allocation(address);
    TRY(value && attribute == IS_MANAGED && a && a->kind <= GRAPH ? OK : INVALID_VALUE);
    *(unsigned *)value = is_managed(a);
    return OK;
}

/* Like a real copy, this first waits for the kernels before it. */
static int reach(const char *address, size_t size) {
    CONTEXT;
    LOCKED;
    wait_for(current->device, current->device->client->submitted);
    Allocation *a = find_allocation(address);
    return a && a->kind <= GRAPH && size <= (size_t)(a->address + a->size - address) ? OK : INVALID_VALUE;
}

int cuMemsetD8_v2(void *address, unsigned char value, size_t size) {
    return reach(address, size) ?: (memset(address, value, size), OK);
}
int cuMemcpyDtoH_v2(void *host, void *address, size_t size) {
    return reach(address, size) ?: (memcpy(host, address, size), OK);
}
int cuMemcpyHtoD_v2(void *address, const void *host, size_t size) {
    return reach(address, size) ?: (memcpy(address, host, size), OK);
}
ALIAS(cuMemsetD8_v2_ptds, cuMemsetD8_v2);
ALIAS(cuMemcpyDtoH_v2_ptds, cuMemcpyDtoH_v2);
ALIAS(cuMemcpyHtoD_v2_ptds, cuMemcpyHtoD_v2);

static unsigned channel_bytes(unsigned format) {
    switch (format) {
    case 0x01:
    case 0x08: return 1;
    case 0x02:
    case 0x09:
    case 0x10: return 2;
    case 0x03:
    case 0x0a:
    case 0x20: return 4;
    default: return 0;
    }
}

static int create_array(void **array, const Shape3D *shape, unsigned levels, Kind kind) {
    CONTEXT;
    TRY(shape && shape->width && (shape->channels == 1 || shape->channels == 2 || shape->channels == 4)
            ? OK
            : INVALID_VALUE);
    u64 size = 0;
    for (unsigned level = 0; level < MIN(MAX(levels, 1), 32); level++) {
        u64 row = times(MAX(shape->width >> level, 1), channel_bytes(shape->format) * shape->channels);
        u64 depth = shape->flags & LAYERED_OR_CUBE ? shape->depth : shape->depth >> level;
        size += times(times(round_up(row, PITCH), MAX(shape->height >> level, 1)), MAX(depth, 1));
    }
    return allocate_in_context(array, size, kind, !(shape->flags & SPARSE_OR_DEFERRED));
}

int cuArrayCreate_v2(void **array, const Shape2D *s) {
    return create_array(array, s ? &(Shape3D){s->width, s->height, 0, s->format, s->channels} : NULL, 1, ARRAY);
}
int cuArray3DCreate_v2(void **array, const Shape3D *shape) { return create_array(array, shape, 1, ARRAY); }
int cuMipmappedArrayCreate(void **array, const Shape3D *shape, unsigned levels) {
    return create_array(array, shape, levels, MIPMAP);
}
int cuArrayDestroy(void *array) { return release_handle(array, ARRAY); }
int cuMipmappedArrayDestroy(void *array) { return release_handle(array, MIPMAP); }

/* The image is not read: every name is a kernel, and all kernels are alike. */
int cuModuleLoadData(void **module, const void *image) {
    CONTEXT;
    return image ? allocate_in_context(module, MODULE_BYTES, MODULE, true) : INVALID_VALUE;
}
int cuModuleUnload(void *module) { return release_handle(module, MODULE); }

int cuModuleGetFunction(void **function, void *module, const char *name) {
    CONTEXT;
    LOCKED;
    Allocation *a = find_allocation(module);
    TRY(!function || !name ? INVALID_VALUE : !a || a->kind != MODULE ? INVALID_HANDLE : OK);
    *function = module;
    return OK;
}
