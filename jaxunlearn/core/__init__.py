"""The base layer. Its public names are exported from `jaxunlearn` itself."""
