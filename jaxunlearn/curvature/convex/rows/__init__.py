"""The ways to hold a share of the rows, on a device or the host. Each answers what `parts.Part` asks."""
