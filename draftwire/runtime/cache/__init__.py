"""The state of rows, and the store of finished ones."""
