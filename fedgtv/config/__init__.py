"""Options and scenarios."""
