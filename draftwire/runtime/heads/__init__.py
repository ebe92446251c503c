"""Prediction heads: MTP and EAGLE-3."""
