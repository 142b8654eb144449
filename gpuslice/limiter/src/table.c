#include "table.h"

#include "system.h"

#include <search.h>
#include <stdlib.h>

static int compare(const void *a, const void *b) {
    u64 first = ((const Entry *)a)->address, second = ((const Entry *)b)->address;
    return (first > second) - (first < second);
}

bool table_add(Table *table, Entry entry) {
    Entry *copy = malloc(sizeof *copy);
    if (!copy) return false;
    *copy = entry;
    lock();
    Entry **node = tsearch(copy, &table->root, compare);
    bool added = node && *node == copy;
    table->count += added;
    unlock();
    if (!added) free(copy);
    return added;
}

static bool look_up(Table *table, u64 address, Entry *entry, bool take) {
    if (!table->count) return false;
    lock();
    Entry **node = tfind(&(Entry){.address = address}, &table->root, compare), *found = node ? *node : NULL;
    if (found) *entry = *found;
    if (found && take) {
        tdelete(found, &table->root, compare);
        table->count--;
        free(found);
    }
    unlock();
    return node;
}

bool table_find(Table *table, u64 address, Entry *entry) { return look_up(table, address, entry, false); }

bool table_take(Table *table, u64 address, Entry *entry) { return look_up(table, address, entry, true); }

static void (*visitor)(Entry *);

static void visit_node(const void *node, VISIT order, int depth __attribute__((unused))) {
    if (order == postorder || order == leaf) visitor(*(Entry *const *)node);
}

void table_visit(Table *table, void (*visit)(Entry *)) {
    lock();
    visitor = visit;
    twalk(table->root, visit_node);
    unlock();
}
