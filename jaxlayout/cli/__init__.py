"""One thin file a command. Each has `main(argv) -> exit status`, and imports only what it uses."""
