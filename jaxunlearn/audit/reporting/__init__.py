"""What an audit found, and how that is shown: as terminal text, a page and a file."""
