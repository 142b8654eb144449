/* Finds glibc's dlsym, dlopen and dlerror without linking to them. Before glibc 2.34 they are in libdl, which an image
 * may lack, and an older loader rejects a reference that expects them in libc. */
#pragma once

/* A sanitizer calls dlsym before it is ready, and its checks would stand in the way of a tail call. */
#define UNSANITIZED __attribute__((no_sanitize("address", "thread", "undefined")))

/* NULL if the process has no libdl, and needs one. NVIDIA's libraries bring it. */
void *loader_function(const char *name);
