"""From a table or a file to a validated panel, and from a panel to padded tensors."""
