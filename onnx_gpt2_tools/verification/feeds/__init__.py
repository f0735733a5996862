"""Feeds: those that users give, ordinary ones made from the graph, and hard ones."""
