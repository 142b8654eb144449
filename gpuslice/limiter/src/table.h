/* A map from an address to a card and a size. Any thread may use it. */
#pragma once
#include "nvidia.h"

typedef struct {
    u64 address;
    int card;
    u64 bytes;
} Entry;

typedef struct {
    void *root;
    _Atomic size_t count;
} Table;

/* The address must not be in the table yet. Returns false for lack of memory. */
bool table_add(Table *table, Entry entry);
bool table_find(Table *table, u64 address, Entry *entry);
bool table_take(Table *table, u64 address, Entry *entry);
/* Calls `visit` with the lock held. */
void table_visit(Table *table, void (*visit)(Entry *));
