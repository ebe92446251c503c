"""Tool calls and reasoning: it renders them into prompts, constrains them with grammars, and parses them."""
