"""One exact head, fitted on all rows over the features of every shard."""
