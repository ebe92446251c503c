"""The two services as this command runs them: their settings, how each is built, and its life as a process."""
