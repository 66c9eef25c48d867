"""What a fitted program is asked: effects, predictions, plans, averages and checks."""
