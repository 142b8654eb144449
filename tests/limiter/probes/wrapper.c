// Wraps the next library's `depth`. Unless the limiter's dlsym ends in a tail call, that is this very function.
#include <dlfcn.h>

int depth(void) {
    int (*next)(void) = dlsym(RTLD_NEXT, "depth");
    return next == depth ? -1 : next() + 1;
}
