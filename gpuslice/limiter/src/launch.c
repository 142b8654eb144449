/* Holds launches outside the container's part of each period. The plugin decides that part, and writes the gate. */
#include "driver.h"
#include "slots.h"

/* So that a gate which the plugin has opened is noticed soon. */
#define LONGEST_SLEEP (20 * MILLISECOND)

static const Gate *_Atomic gate;

static u64 time_until_open(void) {
    u64 until = gate->until, length = gate->length, start = gate->start % PERIOD, time = now();
    /* The plugin has stopped writing, or wrote this before the last boot. */
    if (until - time > GATE_LIFETIME) return 0;
    u64 position = (time + PERIOD - start) % PERIOD;
    return position < length ? 0 : PERIOD - position;
}

__attribute__((noinline)) static void wait_for_turn(Handle stream) {
    if (!gate) {
        /* The plugin knows the container's processes by their slots, and with no memory limit this has none yet. */
        own_holdings();
        gate = folder()->gate;
    }
    /* A launch during capture runs nothing. */
    if (!time_until_open() || is_capturing(stream)) return;
    for (u64 wait; (wait = time_until_open());) sleep_for(smaller(wait, LONGEST_SLEEP));
}

static inline void pass_gate(Handle stream) {
    const Gate *mapped = gate;
    if (!mapped || mapped->until) wait_for_turn(stream);
}

#define GATED(name, on_stream, parameters, ...)                                                                        \
    int name parameters {                                                                                              \
        pass_gate(on_stream);                                                                                          \
        return DRIVER(name, __VA_ARGS__);                                                                              \
    }
#define BOTH_GATED(name, on_stream, ...)                                                                               \
    GATED(name, on_stream, __VA_ARGS__)                                                                                \
    GATED(name##_ptsz, per_thread(on_stream), __VA_ARGS__)
#define KERNEL_ARGUMENTS function, grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes, stream, arguments

// clang-format off
BOTH_GATED(cuLaunchKernel, stream, (KERNEL_PARAMETERS, void **extra), KERNEL_ARGUMENTS, extra)
BOTH_GATED(cuLaunchCooperativeKernel, stream, (KERNEL_PARAMETERS), KERNEL_ARGUMENTS)
BOTH_GATED(cuLaunchKernelEx, config ? config->stream : NULL,
           (const LaunchConfig *config, Handle function, void **arguments, void **extra),
           config, function, arguments, extra)
BOTH_GATED(cuGraphLaunch, stream, (Handle graph, Handle stream), graph, stream)
// clang-format on
