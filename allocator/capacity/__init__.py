"""Answers questions of capacity on a snapshot: what would fit, beside what, and how much more."""
