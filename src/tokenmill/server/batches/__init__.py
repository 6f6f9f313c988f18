"""OpenAI's Files and Batch APIs: jobs that are kept on the disk and run behind other requests."""
