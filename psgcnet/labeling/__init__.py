"""The labeling page: its server, its sessions and the quick model that proposes points."""
