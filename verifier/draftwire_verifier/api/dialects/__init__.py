"""The HTTP APIs as data: how each one reads a body and formats an answer. Nothing here touches a socket."""
