"""Face recognition: templates, score normalization, search and re-ranking."""
