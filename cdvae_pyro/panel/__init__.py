"""A table with named roles, checked and sorted. Nothing here needs torch."""
