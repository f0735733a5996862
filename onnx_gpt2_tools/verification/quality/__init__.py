"""How close a model of lower precision is to its original, on feeds like those that it meets in use."""
