"""Tool calls and reasoning in an answer: their formats, the grammars that constrain them, and their parser."""
