"""Empties the least-used nodes of pools, so that an autoscaler can remove them."""
