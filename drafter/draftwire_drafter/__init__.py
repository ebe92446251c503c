"""The drafter: providers, row groups, checkpoints and the service. Private."""
