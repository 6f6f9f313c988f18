"""Models as Ray Serve applications behind one ingress. Only this package imports Ray."""
