"""Image geometry, resampling and color."""
