"""The models that an audit trains from scratch: references and shadows."""
