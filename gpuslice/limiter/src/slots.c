#include "slots.h"

#include <fcntl.h>
#include <stdatomic.h>
#include <unistd.h>

static State *_Atomic shared;
static int state_file = -1;
static _Atomic int own_slot = -1;

void forget_slot(void) {
    /* The file is opened again, because a daemon closes every descriptor after its fork. */
    shared = NULL;
    own_slot = -1;
}

static State *map_state(void) {
    static State private;
    State *mapped = map_file("state", sizeof(State), true, &state_file);
    if (!mapped) say("cannot use %s/state, so each process is counted alone", folder()->path);
    return mapped ?: &private;
}

State *state(void) {
    if (!shared) {
        folder();
        lock();
        if (!shared) shared = map_state();
        unlock();
    }
    return shared;
}

static struct flock byte_of(int slot) { return (struct flock){.l_type = F_WRLCK, .l_start = slot, .l_len = 1}; }

static int take_slot(State *all) {
    for (unsigned slot = 0; state_file >= 0 && slot < MOST_PROCESSES; slot++) {
        struct flock byte = byte_of(slot);
        if (fcntl(state_file, F_SETLK, &byte)) continue;
        for (int card = 0; card < MOST_CARDS; card++)
            all->holdings[slot][card].in_flight = all->holdings[slot][card].managed = 0;
        for (unsigned slots = all->slots; slots <= slot;) atomic_compare_exchange_weak(&all->slots, &slots, slot + 1);
        return slot;
    }
    if (state_file >= 0) say("no slot is free in %s/state, so other processes may not count this one", folder()->path);
    return MOST_PROCESSES;
}

struct Holding *own_holdings(void) {
    State *all = state();
    if (own_slot < 0) {
        lock();
        if (own_slot < 0) own_slot = take_slot(all);
        unlock();
    }
    return all->holdings[own_slot];
}

static void add(Holders *holders, const struct Holding *holding, unsigned pid) {
    /* In this order, because managed memory moves from the first to the second. */
    holders->in_flight += holding->in_flight;
    holders->managed += holding->managed;
    holders->pids[holders->count++] = pid;
}

void list_holders(int card, Holders *holders) {
    State *all = state();
    int slots = smaller(all->slots, MOST_PROCESSES), own = own_slot;
    holders->in_flight = holders->managed = holders->count = 0;
    add(holders, own < 0 ? &(struct Holding){0} : &all->holdings[own][card], getpid());
    for (int slot = 0; slot < slots; slot++) {
        /* This does not report the caller's own lock, and numbers the holder as the caller's namespace does. */
        struct flock byte = byte_of(slot);
        if (!fcntl(state_file, F_GETLK, &byte) && byte.l_type != F_UNLCK)
            add(holders, &all->holdings[slot][card], byte.l_pid);
    }
}
