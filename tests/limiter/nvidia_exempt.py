"""The entry points that look as if they allocate or launch, and have no hook. Each is named in full."""

_MEASURED = "; whatever it takes on the card is in NVML's figure, so it counts against later requests"

_REASONS = {
    "allocates the host's memory": "cuMemAllocHost cuMemAllocHost_v2 cuMemHostAlloc",
    "runs a function on the host": """
        cuLaunchHostFunc cuLaunchHostFunc_ptsz cuLaunchHostFunc_v2 cuLaunchHostFunc_v2_ptsz""",
    "has 32-bit sizes; since CUDA 3.2 the header and cuGetProcAddress both lead to _v2 instead": """
        cuArray3DCreate cuArrayCreate cuCtxCreate cuDeviceTotalMem cuMemAlloc cuMemAllocPitch cuMemGetInfo""",
    "replaced by cuLaunchKernel in CUDA 4.0; its time is measured and delays the launches that have a hook": """
        cuLaunch cuLaunchGrid cuLaunchGridAsync""",
    "deprecated since CUDA 11.3, and spans cards, where holding one back would make the others spin": """
        cuLaunchCooperativeKernelMultiDevice""",
    f"a context for graphics or video, made without asking for a size{_MEASURED}": """
        cuGLCtxCreate cuGLCtxCreate_v2 cuVDPAUCtxCreate cuVDPAUCtxCreate_v2""",
    f"divides the primary context's processors, and may start that context{_MEASURED}": "cuGreenCtxCreate",
    f"describes an allocation that the driver makes only when the graph is uploaded or launched{_MEASURED}": """
        cuGraphAddMemAllocNode""",
    f"makes a stream or an event, which has no size to ask for{_MEASURED}": """
        cuEventCreate cuEventCreateFromEGLSync cuGreenCtxStreamCreate cuStreamCreate cuStreamCreateWithPriority""",
    "makes an empty graph, or a condition in one": "cuGraphConditionalHandleCreate cuGraphCreate",
    "makes a view of memory that was allocated by another call": "cuSurfObjectCreate cuTexObjectCreate cuTexRefCreate",
    "makes an object to which memory allocated by another call is then bound": """
        cuLogicalEndpointCreate cuMulticastCreate""",
    "starts the linker, which runs on the host": "cuLinkCreate cuLinkCreate_v2",
    "counts references to an object of the program's own": """
        cuGraphRetainUserObject cuUserObjectCreate cuUserObjectRetain""",
    "adds a reference to memory that is already mapped": "cuMemRetainAllocationHandle",
    "only reads properties": """
        cuGraphMemAllocNodeGetParams cuMemGetAllocationGranularity cuMemGetAllocationPropertiesFromHandle""",
    "sets a field of a tensor map": "cuTensorMapSetAllocationClass",
}

EXEMPT = {name: reason for reason, names in _REASONS.items() for name in names.split()}
