/* The files of the container's limits folder. folder.py writes them, in the same layouts. */
#pragma once
#include "system.h"

enum { MOST_CARDS = 64, MOST_PROCESSES = 1024, STATE_BYTES = 2 << 20 };

#define PERIOD (100 * MILLISECOND)
#define GATE_LIFETIME (2 * SECOND)

/* `limits` has one for each card with a memory limit. Elsewhere, a card is its position there. */
typedef struct {
    char uuid[48];
    u64 share;
} Limit;

/* `gate`: until that time, launches wait outside this part of each period. */
typedef struct {
    _Atomic u64 until;
    _Atomic unsigned length, start;
} Gate;

/* `pids` has one for each of the container's processes that the plugin has seen. */
typedef struct {
    unsigned host, local;
} Pids;

/* `state`, which all the container's processes map. See account.c. */
typedef struct {
    _Atomic u64 refusals[MOST_CARDS];
    /* How many slots have ever been taken. */
    _Atomic unsigned slots;
    struct Account {
        _Atomic u64 claimed, base, measured_at;
    } accounts[MOST_CARDS];
    /* By slot and card. The last slot is for processes that found no other. */
    struct Holding {
        _Atomic u64 in_flight, managed;
    } holdings[MOST_PROCESSES + 1][MOST_CARDS];
} State;
_Static_assert(sizeof(State) <= STATE_BYTES, "the state must fit its file");

typedef struct {
    char path[1024];
    int cards;
    Limit limits[MOST_CARDS];
    const Gate *gate;
} Folder;

/* Reads the folder on first use. With none, there are no cards and the gate is open. */
const Folder *folder(void);
/* Reads up to `size` bytes of a file in the folder. Returns how many, or -1. */
long read_file(const char *name, void *content, size_t size);
/* Maps a file in the folder, and leaves it open as `*file`. Returns NULL if it is missing or short. */
void *map_file(const char *name, size_t size, bool writable, int *file);
