"""Starting Ray and running trials under Tune."""
