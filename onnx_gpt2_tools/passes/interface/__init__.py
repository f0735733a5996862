"""Passes that change what a model takes, gives or declares."""
