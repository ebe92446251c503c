"""The ops that models are written over, for each kind of device."""
