#include "folder.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define MOUNT_POINT "/.gpuslice"

static Folder found;
static _Atomic bool loaded;

static int open_file(const char *name, int mode) {
    char path[sizeof found.path + 16];
    snprintf(path, sizeof path, "%s/%s", found.path, name);
    return open(path, mode | O_CLOEXEC);
}

long read_file(const char *name, void *content, size_t size) {
    int file = open_file(name, O_RDONLY);
    if (file < 0) return -1;
    long length = read(file, content, size);
    close(file);
    return length;
}

void *map_file(const char *name, size_t size, bool writable, int *file) {
    *file = open_file(name, writable ? O_RDWR : O_RDONLY);
    if (*file < 0) return NULL;
    /* Not fstat, whose symbol is newer than glibc 2.17. */
    if (lseek(*file, 0, SEEK_END) >= (off_t)size) {
        void *content = mmap(NULL, size, writable ? PROT_READ | PROT_WRITE : PROT_READ, MAP_SHARED, *file, 0);
        if (content != MAP_FAILED) return content;
    }
    close(*file);
    *file = -1;
    return NULL;
}

static void load(void) {
    static const Gate open_gate;
    const char *named = access(MOUNT_POINT, F_OK) ? secure_getenv("GPUSLICE_LIMITS") : NULL;
    snprintf(found.path, sizeof found.path, "%s", named ?: MOUNT_POINT);
    long length = read_file("limits", found.limits, sizeof found.limits);
    if (length < 0) say("cannot read %s/limits (%m), so this process is not held to a share", found.path);
    found.cards = length < 0 ? 0 : length / sizeof(Limit);
    int file;
    found.gate = map_file("gate", sizeof(Gate), false, &file) ?: &open_gate;
    if (file >= 0) close(file);
}

const Folder *folder(void) {
    if (!loaded) {
        lock();
        if (!loaded) load();
        loaded = true;
        unlock();
    }
    return &found;
}
