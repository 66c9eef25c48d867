"""From a checked panel to the padded tensors that models and guides read."""
