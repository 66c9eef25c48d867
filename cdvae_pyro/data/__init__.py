"""Files to panels, and results to files."""
