"""Whole strategies: the mean outcome at each step, had all units followed a plan from entry."""
