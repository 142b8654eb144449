/* Gives a program that looks a function up its hook. The driver answers first, and its answer is exchanged by address,
 * so the driver still chooses between a function's versions and variants. */
#include "driver.h"

#include <dlfcn.h>
#include <string.h>

#if defined(__has_attribute) && __has_attribute(musttail)
#define TAIL_CALL __attribute__((musttail))
#else
#define TAIL_CALL
#endif

#define ROW(library, name, parameters) {#name, name},
static const struct {
    const char *name;
    void *address;
} hooks[] = {HOOKS(ROW)};

#define HOOK_COUNT (sizeof hooks / sizeof *hooks)

/* The hook of this name, or HOOK_COUNT. It calls nothing for other libraries' names: an allocator or a sanitizer may be
 * looking up the very function that it would call. */
UNSANITIZED __attribute__((noinline)) static Function hook_named(const char *name) {
    bool cuda = name[0] == 'c' && name[1] == 'u' && name[2] >= 'A' && name[2] <= 'Z';
    bool nvml = name[0] == 'n' && name[1] == 'v' && name[2] == 'm';
    for (Function hook = 0; (cuda || nvml) && hook < HOOK_COUNT; hook++)
        if (!strcmp(name, hooks[hook].name)) return hook;
    return HOOK_COUNT;
}

__attribute__((noinline)) static void *look_up_hooked(void *handle, Function hook) {
    void *ours = hooks[hook].address, *drivers = loaded_function(hook);
    void *found = handle == RTLD_NEXT ? ours : glibc_dlsym()(handle, hooks[hook].name);
    if (found != ours) return found && found == drivers ? ours : found;
    if (drivers) return ours;
    /* A hook is no sign that there is a driver. This lookup also sets dlerror. */
    found = glibc_dlsym()(RTLD_NEXT, hooks[hook].name);
    /* What follows this library need not follow the caller, and may be the caller. */
    return handle == RTLD_NEXT ? NULL : found;
}

EXPORT UNSANITIZED void *dlsym(void *handle, const char *name) {
    Function hook = hook_named(name);
    if (hook < HOOK_COUNT) return look_up_hooked(handle, hook);
    /* glibc resolves RTLD_NEXT and RTLD_DEFAULT from the return address, which must stay the caller's. */
    TAIL_CALL return glibc_dlsym()(handle, name);
}

static int exchanged(int error, void **function) {
    for (Function hook = 0; !error && function && *function && hook < HOOK_COUNT; hook++)
        if (*function == driver_functions[hook]) *function = hooks[hook].address;
    return error;
}

int cuGetProcAddress(const char *name, void **function, int version, u64 flags) {
    return exchanged(DRIVER(cuGetProcAddress, name, function, version, flags), function);
}

int cuGetProcAddress_v2(const char *name, void **function, int version, u64 flags, int *status) {
    return exchanged(DRIVER(cuGetProcAddress_v2, name, function, version, flags, status), function);
}

/* A program built with AddressSanitizer would refuse to start behind any preloaded library. */
EXPORT UNSANITIZED const char *__asan_default_options(void) { return "verify_asan_link_order=0"; }
