"""What a verdict rests on: the duality gap, the rank of X, separation, and the covariance."""
