"""Linear algebra and statistics that several models share."""
