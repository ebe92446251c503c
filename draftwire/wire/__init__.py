"""Converts between protobuf messages and plain values. Protobuf types go no further than this package's callers."""
