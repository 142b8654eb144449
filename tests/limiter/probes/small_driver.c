// The least of libcuda and NVML, in one file that builds for glibc 2.17: one card, used by one process.
#include <string.h>
#include <unistd.h>

static struct Process {
    unsigned pid;
    unsigned long long bytes;
    unsigned gpu_instance, compute_instance;
} user;

int cuCtxGetDevice(int *device) { return *device = 0; }

int cuDeviceGetUuid(void *uuid, int device) { return memset(uuid, 0, 16), 0; }

// A pointer is its own size.
int cuMemAlloc_v2(size_t *pointer, size_t bytes) { return user.pid = getpid(), user.bytes += *pointer = bytes, 0; }

int cuMemAllocManaged(size_t *pointer, size_t bytes, unsigned flags) { return *pointer = 1, 0; }

int cuMemFree_v2(size_t pointer) { return user.bytes -= pointer == 1 ? 0 : pointer, 0; }

// Answers with its last arguments, which travel on the stack.
int cuLaunchKernel(void *function, int a, int b, int c, int d, int e, int f, int g, long stream, long h, long i) {
    return 100 * stream + 10 * h + i;
}

int cuGetProcAddress(const char *name, void **function, int version, long flags) {
    return *function = cuMemAlloc_v2, 0;
}

int nvmlInit_v2(void) { return 0; }

int nvmlDeviceGetHandleByUUID(const char *uuid, void **device) { return *device = &user, 0; }

int nvmlDeviceGetComputeRunningProcesses_v2(void *device, unsigned *count, struct Process *processes) {
    return *count = 1, *processes = user, 0;
}

// Wrapped by wrapper.c.
int depth(void) { return 0; }
