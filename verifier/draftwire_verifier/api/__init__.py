"""The gRPC and HTTP fronts. Each turns its dialect into the one request type."""
