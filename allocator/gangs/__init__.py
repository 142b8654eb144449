"""Places the pods of a gang all together, or not at all."""
