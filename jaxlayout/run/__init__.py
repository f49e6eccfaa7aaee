"""The running process: the driver, the loop, the run folder and whatever watches."""
