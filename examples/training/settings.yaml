# gpuslice's settings for this example. On a real cluster, minutes suit better.
reserveAfterSeconds: 1
