// Compiles only if the library's own declarations agree with NVIDIA's headers. C++, to take a signature apart.
// This makes cuda.h declare every version and stream variant under its exported name.
#define __CUDA_API_VERSION_INTERNAL
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <cuda.h>
#include <cudaTypedefs.h>
#include <nvml.h>
#include <stdbool.h>
#include <stddef.h>

namespace ours {
#include "hooks.h"
#define DECLARE(library, name, parameters) int name parameters;
HOOKS(DECLARE)
CALLS(DECLARE)
} // namespace ours

// Integers agree in size and sign, and an enum in size.
template <class Ours, class Theirs> constexpr bool agrees_as_number() {
    if constexpr (__is_enum(Theirs)) return sizeof(Ours) == sizeof(Theirs);
    return sizeof(Ours) == sizeof(Theirs) && (Ours(-1) < 0) == (Theirs(-1) < 0);
}
template <class Ours, class Theirs> constexpr bool agrees = agrees_as_number<Ours, Theirs>();
template <class Ours, class Theirs> constexpr bool agrees<Ours *, Theirs *> = agrees<Ours, Theirs>;
template <class Ours, class Theirs> constexpr bool agrees<const Ours *, const Theirs *> = agrees<Ours, Theirs>;
// What the library never looks into.
template <class Theirs> constexpr bool agrees<void, Theirs> = true;
// Lists of different lengths do not compile.
template <class Result, class... Ours, class... Theirs>
constexpr bool agrees<int(Ours...), Result(Theirs...)> = agrees<int, Result> && (agrees<Ours, Theirs> && ...);

#define VALUE(member, in) ((in *)0)->member
#define FIELD(Ours, member, Theirs, theirs)                                                                            \
    (offsetof(ours::Ours, member) == offsetof(Theirs, theirs) &&                                                       \
     sizeof VALUE(member, ours::Ours) == sizeof VALUE(theirs, Theirs))
#define STRUCT(Ours, Theirs, fields) template <> constexpr bool agrees<ours::Ours, Theirs> = fields
#define WHOLE(Ours, Theirs, fields) STRUCT(Ours, Theirs, sizeof(ours::Ours) == sizeof(Theirs) && fields)
#define NAMED(Ours, Theirs, member) FIELD(Ours, member, Theirs, member)
#define PLACEMENT(Theirs, its_type, its_handles)                                                                       \
    STRUCT(Placement, Theirs,                                                                                          \
           FIELD(Placement, type, Theirs, its_type) && FIELD(Placement, handle_types, Theirs, its_handles) &&          \
               FIELD(Placement, location, Theirs, location.type) && FIELD(Placement, device, Theirs, location.id) &&   \
               FIELD(Placement, device_of_domain, Theirs, location.localized.deviceId))
#define SIZES(Ours, Theirs) NAMED(Ours, Theirs, total) && NAMED(Ours, Theirs, free) && NAMED(Ours, Theirs, used)

PLACEMENT(CUmemAllocationProp, type, requestedHandleTypes);
PLACEMENT(CUmemPoolProps, allocType, handleTypes);
STRUCT(LaunchConfig, CUlaunchConfig, FIELD(LaunchConfig, stream, CUlaunchConfig, hStream));
WHOLE(NvmlMemory, nvmlMemory_t, SIZES(NvmlMemory, nvmlMemory_t));
WHOLE(NvmlMemoryV2, nvmlMemory_v2_t,
      SIZES(NvmlMemoryV2, nvmlMemory_v2_t) && NAMED(NvmlMemoryV2, nvmlMemory_v2_t, reserved));
WHOLE(NvmlProcess, nvmlProcessInfo_t,
      NAMED(NvmlProcess, nvmlProcessInfo_t, pid) && FIELD(NvmlProcess, bytes, nvmlProcessInfo_t, usedGpuMemory));

#define DECLARED(library, name, parameters) static_assert(agrees<decltype(ours::name), decltype(::name)>, #name);
HOOKS(DECLARED)
CALLS(DECLARED)

// The test writes a line for each typedef that the real driver answers with a hooked function.
#define TYPEDEF(name, type) static_assert(agrees<decltype(&ours::name), type>, #type);
#include "typedefs.h"

// The test checks that each constant of the library's is named here.
#define CONSTANT(name, theirs) static_assert(int(ours::name) == int(theirs), #name)
CONSTANT(CUDA_OUT_OF_MEMORY, CUDA_ERROR_OUT_OF_MEMORY);
CONSTANT(CUDA_NOT_FOUND, CUDA_ERROR_NOT_FOUND);
CONSTANT(ALLOCATION_PINNED, CU_MEM_ALLOCATION_TYPE_PINNED);
CONSTANT(LOCATION_DEVICE, CU_MEM_LOCATION_TYPE_DEVICE);
CONSTANT(LOCATION_DEVICE_DOMAIN, CU_MEM_LOCATION_TYPE_DEVICE_LOCALITY_DOMAIN);
CONSTANT(POOL_RESERVED, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT);
CONSTANT(POOL_USED, CU_MEMPOOL_ATTR_USED_MEM_CURRENT);
CONSTANT(POINTER_IS_MANAGED, CU_POINTER_ATTRIBUTE_IS_MANAGED);
CONSTANT(CAPTURE_RELAXED, CU_STREAM_CAPTURE_MODE_RELAXED);
CONSTANT(NVML_UNINITIALIZED, NVML_ERROR_UNINITIALIZED);
CONSTANT(NVML_INVALID_ARGUMENT, NVML_ERROR_INVALID_ARGUMENT);
CONSTANT(NVML_FUNCTION_NOT_FOUND, NVML_ERROR_FUNCTION_NOT_FOUND);
static_assert(NVML_NOT_AVAILABLE == (unsigned long long)NVML_VALUE_NOT_AVAILABLE);
// A cast to a pointer is no constant, so these two become casts to a number.
#define Handle size_t
#define CUstream size_t
static_assert(STREAM_PER_THREAD == CU_STREAM_PER_THREAD);
