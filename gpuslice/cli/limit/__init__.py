"""`gpuslice limit`: runs a program under the limiter with no Kubernetes, or tests the limiter on a real card."""
