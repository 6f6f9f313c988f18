"""The models behind the routes, and how one process holds them."""
