"""`gpuslice plan`: questions of capacity, answered with nothing changed."""
