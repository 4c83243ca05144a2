"""The workers that hold the rows, and the batch of runs that a driver takes through them."""
