"""What the server does with the replies of its clients."""
