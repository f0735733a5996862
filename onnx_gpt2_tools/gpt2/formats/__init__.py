"""A reader and a writer for each format that GPT-2 is kept in."""
