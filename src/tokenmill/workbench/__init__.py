"""Work on models apart from serving them: converting, packaging, measuring and pruning."""
