"""One file for each command that works on a checkpoint, with no model and no devices."""
