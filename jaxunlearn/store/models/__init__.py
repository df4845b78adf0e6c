"""From a store's rows to its model: the preprocessing, the linear models and the SISA ensemble."""
