"""Round trips through the SDK, beside raw TCP and a plain FastAPI service."""
