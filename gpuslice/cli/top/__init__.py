"""`gpuslice top`: what is granted against what is used."""
