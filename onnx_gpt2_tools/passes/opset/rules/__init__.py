"""The rules that the table names, by operator family."""
