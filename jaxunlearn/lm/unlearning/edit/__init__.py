"""The default method: a small edit of a few layers, which takes each span to where it would be if unseen."""
