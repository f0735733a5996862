"""Model files. Large weights stay on disk from reading to writing."""
