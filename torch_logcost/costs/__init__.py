"""The costs that users call: their checks and their autograd."""
