"""All that knows store format 1. Such a store is read as it is, until its first request writes it in today's format."""
