"""Moves pods to other cards: who may move, the plans, and carrying them out."""
