/* Reads the state file. An installed driver shows only what this process may open the device nodes of. */
#include "state.h"
#include <dlfcn.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

enum { NVIDIA_MAJOR = 195, CONTROL_MINOR = 255, CAPS_MAJOR = 121, MONITOR_MINOR = 2 };

/* With no kernel module behind a node, ENXIO is what a process that may open it gets. */
bool may_open(const char *path) {
    int node = open(path, O_RDWR | O_CLOEXEC);
    return node < 0 ? errno == ENXIO : !close(node);
}

/* Like NVIDIA's libraries, this makes a missing node if it can. The device cgroup still decides. */
static bool may_use(int minor) {
    char path[32] = "/dev/nvidiactl";
    if (minor != CONTROL_MINOR) snprintf(path, sizeof path, "/dev/nvidia%d", minor);
    bool made = !mknod(path, S_IFCHR, makedev(NVIDIA_MAJOR, minor)), allowed = may_open(path);
    if (made) allowed ? chmod(path, 0666) : unlink(path);
    return allowed;
}

/* A capability is held by whoever may read its node. */
static bool is_capable(int minor) {
    char path[48];
    snprintf(path, sizeof path, "/dev/nvidia-caps/nvidia-cap%d", minor);
    bool made_folder = !mkdir("/dev/nvidia-caps", 0755), made = !mknod(path, S_IFCHR, makedev(CAPS_MAJOR, minor));
    int node = open(path, O_RDONLY | O_CLOEXEC);
    bool allowed = node < 0 ? errno == ENXIO : !close(node);
    if (made) allowed ? chmod(path, 0444) : unlink(path);
    if (made_folder && !allowed) rmdir("/dev/nvidia-caps");
    return allowed;
}

bool find_installed(const char *name, char path[PATH_SIZE]) {
    Dl_info library;
    char folder[4096], *end;
    if (getenv("NVML_STAND_IN_STATE")) return false;
    snprintf(folder, sizeof folder, "%s", dladdr(find_installed, &library) ? library.dli_fname : "");
    while ((end = strrchr(folder, '/'))) {
        *end = 0;
        snprintf(path, PATH_SIZE, "%s/%s", folder, name);
        if (!access(path, F_OK)) return true;
    }
    return false;
}

const char *state_path(void) { return getenv("NVML_STAND_IN_STATE") ?: "/run/nvml-stand-in/state"; }

static bool read_card(State *s, const char *line) {
    Card *c = &s->card[s->cards];
    if (s->cards == MOST_CARDS) return false;
    int fields = sscanf(line, "card %95s %llu %llu %d %d %d %d %d %d %d %d %d %d %95[^\n]", c->uuid, &c->total,
                        &c->reserved, &c->numa, &c->nvlink_group, &c->mig, &c->compute_mode, &c->minor, &c->error,
                        &c->memory_error, &c->recovery_action, &c->remap_failed, &c->hangs, c->model);
    if (fields != 14 || (s->installed && !may_use(c->minor))) return false;
    if (c->mig > 0 && !s->may_monitor) s->may_monitor = is_capable(MONITOR_MINOR);
    c->samples_error = 0;
    s->cards++;
    return true;
}

/* Reads a line about the latest card. */
static void read_detail(State *s, const char *line) {
    Instance i = {.card = s->cards - 1};
    Declared p = {.card = i.card};
    Xid x = {.card = i.card};
    Work w = {.card = i.card};
    int gpu_minor, compute_minor;
    sscanf(line, "samples %d", &s->card[i.card].samples_error);
    if (2 == sscanf(line, "work %u %u", &w.pid, &w.percent) && s->works < MOST_LINES) s->work[s->works++] = w;
    if (3 == sscanf(line, "process %u %u %llu", &p.gpu_instance, &p.pid, &p.bytes) && s->processes < MOST_LINES)
        s->process[s->processes++] = p;
    if (2 == sscanf(line, "xid %u %u", &x.gpu_instance, &x.code) && s->xids < MOST_LINES) s->xid[s->xids++] = x;
    if (8 == sscanf(line, "instance %95s %llu %u %u %u %u %d %d", i.uuid, &i.total, &i.index, &i.slices,
                    &i.gpu_instance, &i.compute_instance, &gpu_minor, &compute_minor)) {
        i.usable = !s->installed || (is_capable(gpu_minor) && is_capable(compute_minor));
        if ((i.usable || s->may_monitor) && s->instances < MOST_INSTANCES) s->instance[s->instances++] = i;
    }
}

/* An installed driver keeps its state as firmware. A container has it only if the device plugin has passed it on. */
void load(State *s) {
    char firmware[PATH_SIZE], line[512];
    s->installed = find_installed("lib/firmware/nvidia/" VERSION "/gsp_stand_in.bin", firmware);
    FILE *file = fopen(s->installed ? firmware : state_path(), "re");
    bool shown = false;
    s->init_error = DRIVER_NOT_LOADED;
    s->may_monitor = !s->installed;
    s->cards = s->instances = s->processes = s->works = s->xids = 0;
    while (file && fgets(line, sizeof line, file)) {
        sscanf(line, "driver %d %d", &s->driver, &s->init_error);
        if (!strncmp(line, "card ", 5))
            shown = read_card(s, line);
        else if (shown)
            read_detail(s, line);
    }
    if (file) fclose(file);
    if (s->installed && !may_use(CONTROL_MINOR)) s->init_error = DRIVER_NOT_LOADED;
}

u64 declared_bytes(const State *s, unsigned card, const Instance *instance) {
    u64 bytes = 0;
    for (const Declared *p = s->process; p < s->process + s->processes; p++)
        if (p->card == card && (!instance || p->gpu_instance == instance->gpu_instance)) bytes += p->bytes;
    return bytes;
}
