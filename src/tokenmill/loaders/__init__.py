"""Finds a model's files, and reads them into the forms that the other layers take."""
