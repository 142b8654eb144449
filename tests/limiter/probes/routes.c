// Finds functions by every route that a program has, and prints where each answer points. It calls none of them.
//
// Each line of input is ROUTE NAME VERSION FLAGS. Each line of output is FILE OFFSET RESULT STATUS.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// The test writes LINKED(X), which lists the functions that this program is linked to.
#include "linked.h"

#define DECLARE(name) void name(void);
#define ENTRY(name) {#name, name},
LINKED(DECLARE)
static const struct {
    const char *name;
    void *address;
} linked[] = {LINKED(ENTRY){NULL, NULL}};

// The first version has no status, and ignores the extra argument.
typedef int Lookup(const char *name, void **address, int version, unsigned long flags, int *status);

static Lookup *asked_of(Lookup *lookup, int version) {
    void *address = NULL;
    int status;
    lookup("cuGetProcAddress", &address, version, 0, &status);
    return address;
}

int main(void) {
    void *cuda = dlopen("libcuda.so.1", RTLD_NOW), *nvml = dlopen("libnvidia-ml.so.1", RTLD_NOW);
    Lookup *first = dlsym(cuda, "cuGetProcAddress"), *second = dlsym(cuda, "cuGetProcAddress_v2");
    char route[32], name[128];
    int version;
    unsigned long flags;
    while (scanf("%31s %127s %d %lu", route, name, &version, &flags) == 4) {
        void *address = NULL;
        int result = 0, status = -1;
        Lookup *lookup = NULL;
        dlerror();
        if (!strcmp(route, "link")) {
            for (int i = 0; linked[i].name; i++)
                if (!strcmp(linked[i].name, name)) address = linked[i].address;
        } else if (!strcmp(route, "handle")) {
            address = dlsym(strncmp(name, "nvml", 4) ? cuda : nvml, name);
        } else if (!strcmp(route, "default")) {
            address = dlsym(RTLD_DEFAULT, name);
        } else if (!strcmp(route, "next")) {
            address = dlsym(RTLD_NEXT, name);
        } else if (!strcmp(route, "lookup")) {
            lookup = first;
        } else if (!strcmp(route, "lookup_v2")) {
            lookup = second;
        } else if (!strcmp(route, "nested")) {
            lookup = asked_of(second, 11030);
        } else if (!strcmp(route, "nested_v2")) {
            lookup = asked_of(first, 12000);
        } else {
            abort();
        }
        result = lookup ? lookup(name, &address, version, flags, &status) : dlerror() != NULL;
        Dl_info place = {.dli_fname = "-"};
        if (address && !dladdr(address, &place)) abort();
        printf("%s %ld %d %d\n", basename(place.dli_fname), (char *)address - (char *)place.dli_fbase, result, status);
    }
    return 0;
}
