"""The clients, and the objects that they hand out."""
