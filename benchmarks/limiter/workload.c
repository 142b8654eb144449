/* workload launch|allocate CALLS HELD_MIB: holds that memory, makes the calls, and prints the nanoseconds of each.
 * workload start 1 MIB: makes a context and one allocation. Any failure is the exit status. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

int cuInit(unsigned flags), cuDevicePrimaryCtxRetain(void **context, int device), cuCtxSetCurrent(void *context);
int cuMemAlloc_v2(size_t *pointer, size_t bytes), cuMemFree_v2(size_t pointer);
int cuModuleLoadData(void **module, const void *image), cuModuleGetFunction(void **, void *module, const char *name);
int cuLaunchKernel(void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *, void **,
                   void **);

static void *kernel;

static void check(int error) {
    if (error) exit(error < 100 ? error : 100);
}

static void launch(long calls) {
    while (calls--) check(cuLaunchKernel(kernel, 1, 1, 1, 32, 1, 1, 0, NULL, NULL, NULL));
}

static void allocate(long calls) {
    for (size_t pointer; calls--; check(cuMemFree_v2(pointer))) check(cuMemAlloc_v2(&pointer, 2 << 20));
}

static double nanoseconds(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e9 + time.tv_nsec;
}

int main(int count, char **arguments) {
    void *context, *module;
    size_t held;
    long calls = atol(arguments[2]);
    check(cuInit(0));
    check(cuDevicePrimaryCtxRetain(&context, 0));
    check(cuCtxSetCurrent(context));
    check(cuMemAlloc_v2(&held, atol(arguments[3]) << 20));
    if (!strcmp(arguments[1], "start")) return 0;
    check(cuModuleLoadData(&module, "// Nothing runs."));
    check(cuModuleGetFunction(&kernel, module, "nothing"));
    void (*work)(long) = strcmp(arguments[1], "launch") ? allocate : launch;
    work(100);
    double started = nanoseconds();
    work(calls);
    printf("%f\n", (nanoseconds() - started) / calls);
    return 0;
}
