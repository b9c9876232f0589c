"""HTTP itself: connections, the gate in front of the routes, bodies and replies."""
