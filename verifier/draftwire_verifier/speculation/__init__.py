"""Which rows draft, how deep, and how long a draft is waited for."""
