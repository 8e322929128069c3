"""A cards directory: files that are derived from its state database, and the commands that change that state."""
