"""The stored form: what a checkpoint holds, the files that say so, and reading and writing them."""
