"""The labeler, which assigns domains, and the teachers, which label frames. Only the labeling worker loads them."""

MIN_AGREEMENT_FRACTION = 0.75  # A dimension value is assigned only if it ranks first on this fraction of the frames.
