/* What real drivers export and the stand-in leaves out, for peers that call it. Every setup gets the same driver. */
#pragma weak nvmlDeviceGetComputeRunningProcesses
#pragma weak cuDeviceGetAttribute

#ifdef NVML
int nvmlDeviceGetComputeRunningProcesses_v2(void *device, unsigned *count, void *processes);

/* An entry of the first version is the first two words of the second's three. */
int nvmlDeviceGetComputeRunningProcesses(void *device, unsigned *count, unsigned long (*processes)[2]) {
    unsigned long listed[16][3];
    unsigned room = *count;
    *count = 16;
    int error = nvmlDeviceGetComputeRunningProcesses_v2(device, count, listed);
    for (unsigned i = 0; !error && i < *count && i < room; i++)
        processes[i][0] = listed[i][0], processes[i][1] = listed[i][1];
    return error ?: *count > room ? 7 : 0;
}
#else
int cuDeviceGetAttribute(int *value, int attribute, int device) { return *value = 128, 0; }
#endif
