"""Subspace clustering: graphs from the coding rate's gradient, judged by gap and coding length."""
