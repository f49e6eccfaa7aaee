# Parameters stay whole; optimizer state is split over the batch axes.
optimizer:
  zero1: {match: "**", split: [data, fsdp]}
