"""What every layer shares: checks of arguments, the log, threads, and moved names."""
