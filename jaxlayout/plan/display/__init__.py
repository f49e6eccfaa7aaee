"""A plan for people to read, in a terminal or on a page."""
