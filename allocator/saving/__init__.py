"""Saves room for the pod or gang that has waited longest, so that smaller pods cannot overtake it for ever."""
