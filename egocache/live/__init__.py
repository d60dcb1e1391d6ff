"""Features as the media arrives."""
