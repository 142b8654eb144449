/* Finds NVIDIA's functions. It takes no lock, because the loader may call a hook while it holds its own. */
#include "driver.h"

#include <dlfcn.h>

#if !defined(__x86_64__) && !defined(__aarch64__)
#error "the limiter is for x86-64 and arm64"
#endif

#define ROW(library, name, parameters) {library, #name},
static const struct {
    Library library;
    const char *name;
} functions[] = {HOOKS(ROW) CALLS(ROW)};

static const char *const sonames[] = {[CUDA] = "libcuda.so.1", [NVML] = "libnvidia-ml.so.1"};
static _Atomic bool resolved[LIBRARIES];
void *_Atomic driver_functions[FUNCTIONS];

static void *find_nothing(void *handle __attribute__((unused)), const char *name __attribute__((unused))) {
    return NULL;
}

UNSANITIZED Dlsym *glibc_dlsym(void) {
    static Dlsym *_Atomic found;
    if (!found) found = loader_function("dlsym");
    return found ?: find_nothing;
}

static void *find(Function function, int flags) {
    Library library = functions[function].library;
    __typeof__(dlopen) *glibc_dlopen;
    if (!resolved[library] && (glibc_dlopen = loader_function("dlopen"))) {
        /* Never closed, so that the addresses stay good. */
        void *handle = glibc_dlopen(sonames[library], RTLD_LAZY | flags);
        for (Function each = 0; handle && each < FUNCTIONS; each++)
            if (functions[each].library == library)
                driver_functions[each] = glibc_dlsym()(handle, functions[each].name);
        if (handle) resolved[library] = true;
        /* The program would take our errors for its own. */
        ((__typeof__(dlerror) *)loader_function("dlerror"))();
    }
    return driver_functions[function];
}

void *loaded_function(Function function) { return find(function, RTLD_NOLOAD); }

void *load_function(Function function) { return find(function, 0); }

int missing_function(Function function) {
    return functions[function].library == CUDA ? CUDA_NOT_FOUND : NVML_FUNCTION_NOT_FOUND;
}
