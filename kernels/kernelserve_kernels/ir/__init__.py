"""Plain data that the other folders pass around: layouts, views, problems and plans."""
