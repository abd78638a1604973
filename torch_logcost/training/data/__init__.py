"""The data as the solver sees it: blocks of rows, their labels and weights, and sums over ranks."""
