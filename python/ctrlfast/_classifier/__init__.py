"""The classifier on codes that every game with labels uses, and the validation that chooses it."""
