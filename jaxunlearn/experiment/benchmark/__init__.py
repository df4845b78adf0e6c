"""`ju.benchmark`: unlearning timed against retraining, over numbers of rows, requests and meshes."""
