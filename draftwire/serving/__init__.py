"""What both services need to face a network: listeners, security, logs and a life cycle. Private."""
