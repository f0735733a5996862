"""Between snapshots and other libraries' graphs."""
