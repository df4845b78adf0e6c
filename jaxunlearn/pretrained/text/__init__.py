"""Text encoders: BERT and its relatives, their tokenizers, and the settings of sentence-transformers."""
