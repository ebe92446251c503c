"""Worker processes, for work whose cost a client chooses. They run under limits, and never import torch."""
