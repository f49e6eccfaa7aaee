# Every array of some size is split over fsdp, and gathered where it is used.
params:
  fsdp: {match: "**", split: fsdp, min_size: 4096}
