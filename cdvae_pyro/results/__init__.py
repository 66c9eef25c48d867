"""What a fit answers, as plain data."""
