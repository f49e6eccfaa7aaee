"""Other layouts for the same run, and which of them is best."""
