/* Every function of NVIDIA's that the library replaces or calls, as X(library, name, parameters). */
#pragma once
#include "nvidia.h"

// clang-format off
#define WITH_PER_THREAD_VARIANT(X, name, parameters) X(CUDA, name, parameters) X(CUDA, name##_ptsz, parameters)
#define KERNEL_PARAMETERS \
    Handle function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x, unsigned block_y, \
    unsigned block_z, unsigned shared_bytes, Handle stream, void **arguments

#define HOOKS(X) \
    X(CUDA, cuGetProcAddress, (const char *, void **, int, u64)) \
    X(CUDA, cuGetProcAddress_v2, (const char *, void **, int, u64, int *)) \
    X(CUDA, cuMemAlloc_v2, (u64 *, size_t)) \
    X(CUDA, cuMemAllocPitch_v2, (u64 *, size_t *, size_t, size_t, unsigned)) \
    X(CUDA, cuMemCreate, (u64 *, size_t, const Placement *, u64)) \
    X(CUDA, cuMemPoolCreate, (Handle *, const Placement *)) \
    WITH_PER_THREAD_VARIANT(X, cuMemAllocAsync, (u64 *, size_t, Handle)) \
    WITH_PER_THREAD_VARIANT(X, cuMemAllocFromPoolAsync, (u64 *, size_t, Handle, Handle)) \
    X(CUDA, cuArrayCreate_v2, (Handle *, const void *)) \
    X(CUDA, cuArray3DCreate_v2, (Handle *, const void *)) \
    X(CUDA, cuMipmappedArrayCreate, (Handle *, const void *, unsigned)) \
    X(CUDA, cuCtxCreate_v2, (Handle *, unsigned, int)) \
    X(CUDA, cuCtxCreate_v3, (Handle *, void *, int, unsigned, int)) \
    X(CUDA, cuCtxCreate_v4, (Handle *, void *, unsigned, int)) \
    X(CUDA, cuDevicePrimaryCtxRetain, (Handle *, int)) \
    X(CUDA, cuMemAllocManaged, (u64 *, size_t, unsigned)) \
    X(CUDA, cuMemFree_v2, (u64)) \
    WITH_PER_THREAD_VARIANT(X, cuMemFreeAsync, (u64, Handle)) \
    X(CUDA, cuMemGetInfo_v2, (size_t *, size_t *)) \
    X(CUDA, cuDeviceTotalMem_v2, (size_t *, int)) \
    WITH_PER_THREAD_VARIANT(X, cuLaunchKernel, (KERNEL_PARAMETERS, void **)) \
    WITH_PER_THREAD_VARIANT(X, cuLaunchCooperativeKernel, (KERNEL_PARAMETERS)) \
    WITH_PER_THREAD_VARIANT(X, cuLaunchKernelEx, (const LaunchConfig *, Handle, void **, void **)) \
    WITH_PER_THREAD_VARIANT(X, cuGraphLaunch, (Handle, Handle)) \
    X(NVML, nvmlDeviceGetMemoryInfo, (Handle, NvmlMemory *)) \
    X(NVML, nvmlDeviceGetMemoryInfo_v2, (Handle, NvmlMemoryV2 *))

#define CALLS(X) \
    X(CUDA, cuDeviceGetCount, (int *)) \
    X(CUDA, cuDeviceGetUuid, (void *, int)) \
    X(CUDA, cuCtxGetDevice, (int *)) \
    X(CUDA, cuCtxPushCurrent_v2, (Handle)) \
    X(CUDA, cuCtxPopCurrent_v2, (Handle *)) \
    X(CUDA, cuCtxDestroy_v2, (Handle)) \
    X(CUDA, cuDevicePrimaryCtxGetState, (int, unsigned *, int *)) \
    X(CUDA, cuDevicePrimaryCtxRelease_v2, (int)) \
    X(CUDA, cuStreamGetCtx, (Handle, Handle *)) \
    X(CUDA, cuStreamIsCapturing, (Handle, int *)) \
    X(CUDA, cuStreamSynchronize, (Handle)) \
    X(CUDA, cuThreadExchangeStreamCaptureMode, (int *)) \
    X(CUDA, cuDeviceGetMemPool, (Handle *, int)) \
    X(CUDA, cuDeviceGetDefaultMemPool, (Handle *, int)) \
    X(CUDA, cuMemPoolGetAttribute, (Handle, int, void *)) \
    X(CUDA, cuMemPoolTrimTo, (Handle, size_t)) \
    X(CUDA, cuPointerGetAttribute, (void *, int, u64)) \
    X(CUDA, cuArrayDestroy, (Handle)) \
    X(CUDA, cuMipmappedArrayDestroy, (Handle)) \
    X(NVML, nvmlInit_v2, (void)) \
    X(NVML, nvmlDeviceGetHandleByUUID, (const char *, Handle *)) \
    X(NVML, nvmlDeviceGetUUID, (Handle, char *, unsigned)) \
    X(NVML, nvmlDeviceGetComputeRunningProcesses_v2, (Handle, unsigned *, NvmlProcess *)) \
    X(NVML, nvmlDeviceGetComputeRunningProcesses_v3, (Handle, unsigned *, NvmlProcess *)) \
    X(NVML, nvmlDeviceGetGraphicsRunningProcesses_v2, (Handle, unsigned *, NvmlProcess *)) \
    X(NVML, nvmlDeviceGetGraphicsRunningProcesses_v3, (Handle, unsigned *, NvmlProcess *))
// clang-format on
