"""What both services need to serve a network: listeners, security, logs and a life cycle. Private."""
