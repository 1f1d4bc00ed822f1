"""Settings, folders, fits and benchmarks: all that the command line does, from Python."""
