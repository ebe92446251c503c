"""Models, KV caches, the prefix store, sampling and kernels. Private, and free of gRPC."""
