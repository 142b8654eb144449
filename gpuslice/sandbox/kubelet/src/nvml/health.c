/* Faults: remapped rows, recovery actions and Xid events. */
#include "nvml.h"

enum { XID_EVENT = 8, RECOVERY_ACTION_FIELD = 230 };

typedef struct {
    unsigned next[MOST_CARDS];
    bool registered[MOST_CARDS];
} EventSet;

typedef struct {
    Handle device;
    u64 type, data;
    unsigned gpu_instance, compute_instance;
} Event;

typedef struct {
    unsigned id, scope;
    long long time, latency;
    int type, result;
    u64 value;
} Field;

int nvmlDeviceGetRemappedRows(Handle h, unsigned *corrected, unsigned *uncorrected, unsigned *due, unsigned *failed) {
    CARD(h);
    *corrected = *uncorrected = *due = 0;
    *failed = c->remap_failed;
    return OK;
}
int nvmlDeviceGetFieldValues(Handle h, int count, Field *fields) {
    CARD(h);
    for (Field *field = fields; field < fields + count; field++) {
        field->result = field->id == RECOVERY_ACTION_FIELD && s.driver >= 570 ? OK : NOT_SUPPORTED;
        field->type = 1;
        field->value = field->result ? ~0ULL : (u64)c->recovery_action;
    }
    return OK;
}
int nvmlDeviceGetSupportedEventTypes(Handle h, u64 *types) {
    CARD(h);
    *types = XID_EVENT;
    return OK;
}
int nvmlEventSetCreate(EventSet **set) {
    DRIVER;
    *set = calloc(1, sizeof **set);
    return OK;
}
int nvmlEventSetFree(EventSet *set) {
    free(set);
    return OK;
}
int nvmlDeviceRegisterEvents(Handle h, u64 types, EventSet *set) {
    CARD(h);
    if (types != XID_EVENT) return NOT_SUPPORTED;
    set->registered[at] = true;
    set->next[at] = 0;
    for (unsigned i = 0; i < s.xids; i++) set->next[at] += s.xid[i].card == at;
    return OK;
}
int nvmlEventSetWait_v2(EventSet *set, Event *event, unsigned timeout_ms) {
    for (unsigned waited = 0;; waited += POLL_MS) {
        DRIVER;
        unsigned passed[MOST_CARDS] = {0};
        for (unsigned i = 0; i < s.xids; i++) {
            unsigned at = s.xid[i].card;
            if (at < MOST_CARDS && set->registered[at] && passed[at]++ == set->next[at]) {
                set->next[at]++;
                unsigned instance = s.xid[i].gpu_instance;
                *event = (Event){handle_of(at), XID_EVENT, s.xid[i].code, instance,
                                 instance == NO_INSTANCE ? NO_INSTANCE : 0};
                return OK;
            }
        }
        if (waited >= timeout_ms) return TIMEOUT;
        usleep(POLL_MS * 1000);
    }
}
ALIAS(nvmlEventSetWait, nvmlEventSetWait_v2);
