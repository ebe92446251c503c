"""Decides which rows draft, how deep, and how long a round waits for a draft."""
