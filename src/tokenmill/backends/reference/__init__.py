"""The NumPy back end: slow and plain, and the oracle for every other."""
