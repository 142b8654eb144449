/* Asks NVML how much of a card the container's processes use. */
#pragma once
#include "slots.h"

typedef struct {
    u64 bytes;
    /* NVML lists this process, under a number that it can tell for its own. */
    bool sees_this_process;
    /* The plugin has yet to name this process. False where there is no plugin. */
    bool awaits_name;
    bool failed;
} Measurement;

/* `device` is the program's own NVML handle of the card, or NULL. With one, the library does not start NVML itself, so
 * the program can still shut it down before a fork. */
Measurement measure(int card, Handle device, const Holders *holders);
