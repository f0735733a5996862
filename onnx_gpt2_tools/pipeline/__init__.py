"""The two things that the library does with graphs: transform one, and compare two."""
