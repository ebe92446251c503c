"""Turns a chat into a prompt: it finds out what the template can show, and writes the rest itself."""
