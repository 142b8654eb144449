/* A stand-in for `nvidia-smi -L`, and for its query of memory. Like the real one, it asks the loader for NVML by name.
 */
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

#define CALL(name, ...) ((int (*)())dlsym(nvml, #name))(__VA_ARGS__)

static const char QUERY[] = "--query-gpu=";
static void *nvml;

static int list(unsigned index, void *card) {
    char model[160], uuid[96];
    void *instance;
    unsigned most = 0;
    if (CALL(nvmlDeviceGetName, card, model, 96) || CALL(nvmlDeviceGetUUID, card, uuid, 96)) return 1;
    printf("GPU %u: %s (UUID: %s)\n", index, model, uuid);
    CALL(nvmlDeviceGetMaxMigDeviceCount, card, &most);
    for (unsigned i = 0, listed = 0; i < most; i++) {
        if (CALL(nvmlDeviceGetMigDeviceHandleByIndex, card, i, &instance)) continue;
        if (CALL(nvmlDeviceGetName, instance, model, 160) || CALL(nvmlDeviceGetUUID, instance, uuid, 96)) return 1;
        printf("  %-15s Device %2u: (UUID: %s)\n", strstr(model, "MIG "), listed++, uuid);
    }
    return 0;
}

/* Prints as --format=csv,noheader,nounits does. */
static int query(const char *fields, void *card) {
    struct {
        unsigned version;
        unsigned long long bytes[4];
    } memory = {2 << 24 | sizeof memory};
    const char *names[] = {"memory.total", "memory.reserved", "memory.free", "memory.used"};
    if (!dlsym(nvml, "nvmlDeviceGetMemoryInfo_v2") || CALL(nvmlDeviceGetMemoryInfo_v2, card, &memory)) return 1;
    for (size_t length; *fields; fields += length + !!fields[length]) {
        unsigned i = 0;
        length = strcspn(fields, ",");
        while (i < 4 && (strlen(names[i]) != length || strncmp(names[i], fields, length))) i++;
        if (i == 4) return printf("Field \"%.*s\" is not a valid field to query.\n", (int)length, fields);
        printf("%llu%s", memory.bytes[i] >> 20, fields[length] ? ", " : "\n");
    }
    return 0;
}

int main(int argc, char **argv) {
    const char *fields = NULL;
    unsigned count;
    void *card;
    for (int i = 1; i < argc; i++)
        if (!strncmp(argv[i], QUERY, strlen(QUERY))) fields = argv[i] + strlen(QUERY);
    if (!(nvml = dlopen("libnvidia-ml.so.1", RTLD_NOW))) return printf("%s\n", dlerror()), 12;
    if (CALL(nvmlInit_v2) || CALL(nvmlDeviceGetCount_v2, &count)) return puts("Failed to initialize NVML"), 9;
    if (!count) return puts("No devices found."), 6;
    for (unsigned i = 0; i < count; i++)
        if (CALL(nvmlDeviceGetHandleByIndex_v2, i, &card) || (fields ? query(fields, card) : list(i, card)))
            return printf("Unable to read GPU %u\n", i), 15;
    return 0;
}
