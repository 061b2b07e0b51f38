"""Saved models, and everything that serves an earlier release."""
