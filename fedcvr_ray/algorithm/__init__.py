"""One round of federated training, and the parts that it is made of. `round.py` is the start."""
