"""The step rules: each takes the solver from one point to the next."""
