"""Measures each container's GPU memory, reports those that exceed their share, and finds use by others."""
