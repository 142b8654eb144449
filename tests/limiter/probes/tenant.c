// Takes the library through each thing that it needs of glibc, under a share of 1 GiB, and prints the results.
#include <dlfcn.h>
#include <gnu/libc-version.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#define LARGE (600UL << 20)

typedef int Allocate(size_t *pointer, size_t bytes);
Allocate cuMemAlloc_v2;
int cuMemAllocManaged(size_t *pointer, size_t bytes, unsigned flags), cuMemFree_v2(size_t pointer), depth(void);
int cuLaunchKernel(void *, int, int, int, int, int, int, int, long, long, long);
int cuGetProcAddress(const char *name, void *function, int version, long flags);

int main(void) {
    size_t first, second;
    int status;
    Allocate *by_handle = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuMemAlloc_v2"), *by_lookup;
    cuGetProcAddress("cuMemAlloc", &by_lookup, 12000, 0);
    printf("glibc=%s depth=%d ", gnu_get_libc_version(), depth());
    printf("launch=%d ", cuLaunchKernel(NULL, 0, 0, 0, 0, 0, 0, 0, 1, 2, 3));
    printf("first=%d ", cuMemAlloc_v2(&first, LARGE));
    printf("linked=%d ", cuMemAlloc_v2(&second, LARGE));
    printf("handle=%d ", by_handle(&second, LARGE));
    printf("lookup=%d ", by_lookup(&second, LARGE));
    cuMemFree_v2(first);
    printf("managed=%d ", cuMemAllocManaged(&first, LARGE, 1));
    // Only the shared state and the parent's lock can tell the child of that memory.
    if (!fork()) _exit(cuMemAlloc_v2(&second, LARGE));
    wait(&status);
    printf("child=%d ", WIFEXITED(status) ? WEXITSTATUS(status) : -1);
    cuMemFree_v2(first);
    printf("freed=%d\n", cuMemAlloc_v2(&second, LARGE));
    return 0;
}
