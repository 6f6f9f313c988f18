"""The step loop: it takes requests, drives the scheduler and an executor, and sends updates."""
