"""The process that owns a server's tables, and the registry through which others find it."""
