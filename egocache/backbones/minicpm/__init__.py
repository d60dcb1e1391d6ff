"""MiniCPM-o 4.5, with none of its remote code."""
