/* The few types and constants of CUDA's driver API and of NVML that the library needs. */
#pragma once
#include <stdbool.h>
#include <stddef.h>

typedef unsigned long long u64;
/* A context, stream, pool, array, function, graph or NVML device. */
typedef void *Handle;

enum { CUDA_OUT_OF_MEMORY = 2, CUDA_NOT_FOUND = 500 };
enum { ALLOCATION_PINNED = 1, LOCATION_DEVICE = 1, LOCATION_DEVICE_DOMAIN = 6 };
enum { POOL_RESERVED = 5, POOL_USED = 7, POINTER_IS_MANAGED = 8, CAPTURE_RELAXED = 2 };
enum { NVML_UNINITIALIZED = 1, NVML_INVALID_ARGUMENT = 2, NVML_FUNCTION_NOT_FOUND = 13 };

#define STREAM_PER_THREAD ((Handle)2)
#define NVML_NOT_AVAILABLE (~0ULL)

/* How both CUmemAllocationProp and CUmemPoolProps begin. */
typedef struct {
    int type, handle_types, location;
    union {
        int device;
        unsigned char device_of_domain;
    };
} Placement;

/* How CUlaunchConfig begins. */
typedef struct {
    unsigned grid[3], block[3], shared_bytes;
    Handle stream;
} LaunchConfig;

typedef struct {
    u64 total, free, used;
} NvmlMemory;

typedef struct {
    unsigned version;
    u64 total, reserved, free, used;
} NvmlMemoryV2;

typedef struct {
    unsigned pid;
    u64 bytes;
    unsigned gpu_instance, compute_instance;
} NvmlProcess;
