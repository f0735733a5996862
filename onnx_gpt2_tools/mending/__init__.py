"""`--for`: makes a model right in a target. Nothing here knows any runtime; it learns what one lacks by running it."""
