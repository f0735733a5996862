"""Passes that lower precision, within a budget."""
