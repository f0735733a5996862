"""What a pass and a rule are, and what they stand on."""
