"""From forecasts to measures and their intervals."""
