"""The ways to step towards the optimum, among which `solver.py` chooses."""
