"""Finds the minimum of J: `fit` and what it is made of."""
