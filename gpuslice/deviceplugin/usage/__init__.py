"""Measures each container's memory and compute, reports overuse and idle shares, and finds use by others."""
