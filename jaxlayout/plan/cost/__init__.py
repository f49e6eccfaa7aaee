"""What a step would cost a device, estimated from its trace."""
