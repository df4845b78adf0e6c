"""The sections of a config file, each with what it builds."""
