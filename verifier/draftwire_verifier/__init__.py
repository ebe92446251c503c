"""The verifier: the scheduler, rounds, readback and the gRPC and HTTP fronts. Private."""
