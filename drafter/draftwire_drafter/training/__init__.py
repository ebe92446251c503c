"""Trains a prediction head by distillation from a native target's own answers."""
