"""Turns token ids into text, logprobs, reasoning and tool calls."""
