"""Small helpers that know nothing of coding rates."""
