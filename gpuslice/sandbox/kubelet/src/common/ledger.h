/* What a kernel module would know: one file, which every process on the cards maps. */
#pragma once
#include "state.h"

enum { MOST_CLIENTS = 1024, MOST_CGROUPS = 16, MOST_LIMITS = 4096, SAMPLES = 64 };

#define SAMPLE_NS 200000000ULL

/* One process on one device, which is a card or a MIG instance. Both are known by `key_of` their UUID. */
typedef struct {
    u64 card, device, bytes;
    /* Nanoseconds of kernels. */
    u64 submitted, done;
    unsigned host_pid;
    /* Its own first, then the ancestors. */
    u64 cgroup[MOST_CGROUPS];
    struct {
        u64 number, busy;
    } sample[SAMPLES];
} Client;

/* Whose turn it is on a device, as of `clock`. */
typedef struct {
    u64 device, clock, turn_left;
    unsigned client;
} Turn;

typedef struct {
    u64 card, cgroup, soft, hard;
} Limit;

typedef struct {
    /* kernel_module.py writes these four. The generation changes with the state file. */
    _Atomic u64 generation, allocation_ns, host_pids, boot_time_ns;
    _Atomic int readiness;
    pthread_mutex_t mutex;
    unsigned clients, limits;
    Turn turn[MOST_CARDS + MOST_INSTANCES];
    Limit limit[MOST_LIMITS];
    Client client[MOST_CLIENTS];
} Ledger;

extern Ledger *ledger;

#define EACH_CLIENT(c) for (Client *c = ledger->client; c < ledger->client + ledger->clients; c++)

bool open_ledger(void);
u64 key_of(const char *uuid);
u64 now_ns(void);
void sleep_ns(u64 duration);
void lock_ledger(void);
void unlock_ledger(void);

/* The rest need the lock. */

Client *new_client(u64 card, u64 device);
/* A client's process ID in the caller's namespace: 0 if it has none there, and -1 if the process is dead. */
int pid_of(const Client *client);
/* What living processes hold of a card or an instance. With a cgroup, only those under it. */
u64 used_bytes(u64 device, u64 cgroup);
/* Adds to what a client holds, unless that passes the device's capacity or the limit of one of its cgroups. */
bool charge(Client *client, u64 bytes, u64 capacity);
Limit *find_limit(u64 card, u64 cgroup);
/* Only a limit on the caller's own cgroup shows in the figures. One on an ancestor refuses without warning. */
void show_own_limit(u64 device, u64 *total, u64 *available);
/* Runs the device's kernels up to the present. */
void take_turns(u64 device);
