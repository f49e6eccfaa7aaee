"""From YAML and overrides to a frozen, validated `Config`."""
