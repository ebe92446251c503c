"""The HTTP front: other APIs, as dialects of the one request type."""
