"""The library that holds a container to its share, and the files through which it is told that share."""
