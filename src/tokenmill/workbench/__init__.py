"""Work on models apart from serving them: converting, measuring and listing."""
