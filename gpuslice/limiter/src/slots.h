/* Gives each process a slot in the shared state. It owns the slot by a record lock on the byte of that number, which
 * ends with the process, however that dies, and which the child of a fork does not inherit. */
#pragma once
#include "folder.h"

/* The live processes that have a slot, and what they hold of one card that NVML may not show. */
typedef struct {
    u64 in_flight, managed;
    unsigned count, pids[MOST_PROCESSES + 1];
} Holders;

State *state(void);
/* What this process holds of each card. Takes a slot on first use. */
struct Holding *own_holdings(void);
void list_holders(int card, Holders *holders);
