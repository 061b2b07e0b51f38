"""Coding rates: public functions, their terms, and the two backends."""
