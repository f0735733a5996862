"""Helpers for reading and editing graphs."""
