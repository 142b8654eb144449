/* Calls NVIDIA's own functions, past the hooks. The library links to neither of NVIDIA's. */
#pragma once
#include "hooks.h"
#include "loader.h"

#define EXPORT __attribute__((visibility("default")))

typedef enum { CUDA, NVML, LIBRARIES } Library;

#define DECLARE(library, name, parameters) EXPORT int name parameters;
HOOKS(DECLARE)
CALLS(DECLARE)
#undef DECLARE

#define NUMBER(library, name, parameters) FUNCTION_##name,
typedef enum { HOOKS(NUMBER) CALLS(NUMBER) FUNCTIONS } Function;
#undef NUMBER

typedef void *Dlsym(void *handle, const char *name);

extern void *_Atomic driver_functions[FUNCTIONS];

Dlsym *glibc_dlsym(void);
/* The driver's function, or NULL if it has none or the program has not loaded its library. */
void *loaded_function(Function function);
/* The same, but loads the library if need be. */
void *load_function(Function function);
/* The error that stands for a missing function. */
int missing_function(Function function);

#define DRIVER(name, ...)                                                                                              \
    ({                                                                                                                 \
        __typeof__(name) *found_ = driver_functions[FUNCTION_##name] ?: load_function(FUNCTION_##name);                \
        found_ ? found_(__VA_ARGS__) : missing_function(FUNCTION_##name);                                              \
    })

/* To a _ptsz function, no stream means the thread's own. */
static inline Handle per_thread(Handle stream) { return stream ? stream : STREAM_PER_THREAD; }

static inline bool is_capturing(Handle stream) {
    int status = 0;
    return !DRIVER(cuStreamIsCapturing, stream, &status) && status;
}
