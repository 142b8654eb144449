# gpuslice's settings for this example. By default a pod is idle after an hour, and use is measured less often.
plugin:
  probeSeconds: 1
  idle: {seconds: 5}
