"""`gpuslice defrag`: plans the moves that make room or empty a node, and has the allocator make them."""
