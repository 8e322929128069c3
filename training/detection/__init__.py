"""Training of the face detector and its refinement network."""
