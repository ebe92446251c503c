"""`draftwire bench`."""
