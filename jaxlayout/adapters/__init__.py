"""NNX, Linen and Equinox behind one interface. Nothing else knows the difference."""
