"""The backends, which implement the models' ops for each kind of device."""
