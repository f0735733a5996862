"""Decides whether two models behave alike. It works on protos, and shares no graph code with the passes."""
