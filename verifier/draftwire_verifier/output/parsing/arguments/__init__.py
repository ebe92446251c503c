"""The syntaxes of a call's arguments. Each module holds the grammar, the parser and the writer of one."""
