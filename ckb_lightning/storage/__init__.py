"""What is kept on disk: safe writing and reading, the shipped configs, and older formats."""
