"""Reading and checking what users type or save: addresses, text files, token ids."""
