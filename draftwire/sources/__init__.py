"""Finding a model, and what can be known of it without its weights. No torch."""
