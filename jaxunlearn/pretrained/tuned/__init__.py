"""Pretrained networks with a classification head, for training, unlearning and saving."""
