"""The generated gRPC contract. scripts/stubs.sh writes the modules beside this one."""
