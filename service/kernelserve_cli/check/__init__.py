"""`kernelserve check`: cases that judge a live service through the public SDK."""
