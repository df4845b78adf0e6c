"""The sums from which preprocessing follows. They are exact, so they depend on the rows and not on how those came."""
