"""The routes of OpenCSG's llm-inference."""
