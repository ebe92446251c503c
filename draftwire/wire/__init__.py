"""Protobuf in, plain values out, and back. Protobuf types go no further than the callers of this package."""
