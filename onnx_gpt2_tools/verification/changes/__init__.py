"""Finds what differs between two graphs, and tries each such region alone."""
