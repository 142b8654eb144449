# Copy `resources` into Kueue's own configuration, and restart Kueue. kubectl cannot apply this file.
# Keep the dialects that your install serves, under the names that it gives their resources.
apiVersion: config.kueue.x-k8s.io/v1beta2
kind: Configuration
resources:
  # gpuslice adds these to a pod but not to a Job's template, so counting them would charge the two differently.
  # Kueue drops them before it transforms, which leaves the prefix free for the outputs below.
  excludeResourcePrefixes: [gpuslice.io/]
  transformations:
    # hami. The -1 cancels the count beside a share, and Kueue stops at 0. So only whole cards use up nvidia.com/gpu.
    - input: nvidia.com/gpu
      strategy: Replace
      outputs: {nvidia.com/gpu: 1}
    - input: nvidia.com/gpumem
      strategy: Replace
      multiplyBy: nvidia.com/gpu
      outputs: {gpuslice.io/total-memory: 1Mi, nvidia.com/gpu: -1}
    - input: nvidia.com/gpucores
      strategy: Replace
      multiplyBy: nvidia.com/gpu
      outputs: {gpuslice.io/total-cores: 1}
    - input: nvidia.com/priority
      strategy: Replace
    # aliyun
    - input: aliyun.com/gpu-mem
      strategy: Replace
      outputs: {gpuslice.io/total-memory: 1Gi}
    # tencent, where 100 cores with no memory are a whole card
    - input: tencent.com/vcuda-core
      strategy: Replace
      outputs: {gpuslice.io/total-cores: 1, nvidia.com/gpu: 10m}
    - input: tencent.com/vcuda-memory
      strategy: Replace
      outputs: {gpuslice.io/total-memory: 256Mi, nvidia.com/gpu: -1}
    # volcano
    - input: volcano.sh/gpu-number
      strategy: Replace
      outputs: {nvidia.com/gpu: 1}
    - input: volcano.sh/gpu-memory
      strategy: Replace
      outputs: {gpuslice.io/total-memory: 1Mi}
    # volcano-vgpu
    - input: volcano.sh/vgpu-number
      strategy: Replace
      outputs: {nvidia.com/gpu: 1}
    - input: volcano.sh/vgpu-memory
      strategy: Replace
      multiplyBy: volcano.sh/vgpu-number
      outputs: {gpuslice.io/total-memory: 1Mi, nvidia.com/gpu: -1}
    - input: volcano.sh/vgpu-cores
      strategy: Replace
      multiplyBy: volcano.sh/vgpu-number
      outputs: {gpuslice.io/total-cores: 1}
