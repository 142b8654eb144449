"""Holds each container to its share."""
