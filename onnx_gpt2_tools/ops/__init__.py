"""What each op is. Passes and the verifier ask here, and keep no lists of their own."""
