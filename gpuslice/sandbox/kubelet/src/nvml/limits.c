/* The limit that drivers from 615 put on a cgroup's memory. */
#include "nvml.h"
#include <linux/capability.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#define UNLIMITED (~0ULL)

/* Only the call that reads has the last field. */
typedef struct {
    const char *cgroup;
    u64 soft, hard, used;
} Limits;

static bool is_admin(void) {
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct data[2];
    return !syscall(SYS_capget, &header, data) && data->effective & 1 << CAP_SYS_ADMIN;
}

/* kernel_module.py names a process's cgroups in the same way. */
static int identify(const char *path, u64 *cgroup) {
    struct stat folder;
    if (stat(path, &folder) || !S_ISDIR(folder.st_mode)) return OPERATING_SYSTEM;
    *cgroup = (u64)folder.st_dev << 40 ^ folder.st_ino;
    return OK;
}

#define LIMITED(handle, limits)                                                                                        \
    DEVICE(handle);                                                                                                    \
    TRY(s.driver < 615               ? FUNCTION_NOT_FOUND                                                              \
        : c->mig > 0                 ? NOT_SUPPORTED                                                                   \
        : !limits || !limits->cgroup ? INVALID_ARGUMENT                                                                \
        : !open_ledger()             ? UNKNOWN                                                                         \
                                     : OK)

int nvmlDeviceSetMemoryLimits_v1(Handle h, const Limits *limits) {
    LIMITED(h, limits);
    u64 cgroup, key = key_of(c->uuid), soft = limits->soft, hard = limits->hard;
    TRY(is_admin() ? OK : NO_PERMISSION);
    TRY(soft > hard || soft > c->total || (hard > c->total && hard != UNLIMITED) ? INVALID_ARGUMENT : OK);
    TRY(identify(limits->cgroup, &cgroup));
    lock_ledger();
    Limit *limit = find_limit(key, cgroup);
    if (!limit && ledger->limits < MOST_LIMITS) limit = &ledger->limit[ledger->limits++];
    if (limit) *limit = !soft && hard == UNLIMITED ? ledger->limit[--ledger->limits] : (Limit){key, cgroup, soft, hard};
    unlock_ledger();
    return limit ? OK : UNKNOWN;
}

int nvmlDeviceGetMemoryLimits_v1(Handle h, Limits *limits) {
    LIMITED(h, limits);
    u64 cgroup, key = key_of(c->uuid);
    TRY(identify(limits->cgroup, &cgroup));
    lock_ledger();
    Limit *limit = find_limit(key, cgroup);
    if (limit) *limits = (Limits){limits->cgroup, limit->soft, limit->hard, used_bytes(key, cgroup)};
    unlock_ledger();
    return limit ? OK : NOT_FOUND;
}
